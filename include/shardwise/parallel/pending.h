#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <type_traits>
#include <vector>

namespace shardwise {

namespace detail {
class Work;
const std::vector<at::Tensor>& wait_for(Work& work);
bool is_ready(const Work& work);
}  // namespace detail

/// A handle to a collective that runs in the background. Destroying it does not cancel the call.
template <typename Result = at::Tensor>
class Pending {
 public:
  /// For the library's own use.
  explicit Pending(std::shared_ptr<detail::Work> work) : work_(std::move(work)) {}

  /// Returns the result, or throws the call's error. It may be called more than once. On a GPU, it
  /// makes the current stream wait for the result.
  Result wait() const {
    if constexpr (std::is_same_v<Result, at::Tensor>) {
      return detail::wait_for(*work_).front();
    } else {
      return detail::wait_for(*work_);
    }
  }

  /// Whether `wait()` would return at once.
  bool ready() const { return detail::is_ready(*work_); }

 private:
  std::shared_ptr<detail::Work> work_;
};

}  // namespace shardwise
