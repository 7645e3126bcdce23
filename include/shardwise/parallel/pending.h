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

/// A collective that goes on in the background. Dropping it cancels nothing.
template <typename Result = at::Tensor>
class Pending {
 public:
  /// For the library's own use.
  explicit Pending(std::shared_ptr<detail::Work> work) : work_(std::move(work)) {}

  /// Returns the result, or throws the call's error; it may be called again. On a GPU it is the
  /// current stream that waits for the data.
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
