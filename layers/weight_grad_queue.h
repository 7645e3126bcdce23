#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

namespace shardwise::detail {

/// Lets the layers of one micro-batch add their weights' gradients straight to `grad`. That saves
/// autograd's temporary tensor of each weight's size, and the work can be put off until later.
///
/// A layer asks for the queue in its forward pass, and uses it in backward if `is_open`.
class WeightGradQueue {
 public:
  /// Without `postpones`, work runs as soon as it is added.
  explicit WeightGradQueue(bool postpones) : postpones_(postpones) {}

  /// The queue for this thread's forward passes. It is null outside a pipeline.
  static std::shared_ptr<WeightGradQueue>& current();
  /// `current()`, if `weight` is a parameter whose gradient no hook waits for; otherwise null.
  static std::shared_ptr<WeightGradQueue> current_for(const at::Tensor& weight);

  bool postpones() const { return postpones_; }
  /// Only the pipeline's own backward pass opens it, since `autograd::grad` must not touch `grad`.
  void set_open(bool is_open) { is_open_ = is_open; }
  bool is_open() const { return is_open_ && !c10::GradMode::is_enabled(); }

  /// `work` reads `operands`, so it is an error if they change in place before it runs.
  void add(std::vector<at::Tensor> operands, std::function<void()> work);
  bool has_work() const { return !items_.empty(); }
  /// Runs what was put off, in the order in which it came.
  void run();

 private:
  struct Item {
    std::vector<at::Tensor> operands;
    int64_t versions;
    std::function<void()> work;
  };

  bool postpones_;
  std::atomic<bool> is_open_ = false;
  std::mutex mutex_;  // backward has a thread for each device
  std::vector<Item> items_;
};

/// Whether the parameter has a gradient to which a kernel can add in place.
bool has_plain_gradient(const at::Tensor& parameter);
/// Adds `gradient` to the parameter's, or makes it the parameter's own.
void accumulate_gradient(const at::Tensor& parameter, const at::Tensor& gradient);

}  // namespace shardwise::detail
