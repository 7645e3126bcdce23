#include "layers/stage_marks.h"

#include <ATen/Functions.h>

#include <mutex>
#include <unordered_map>

#include "util/require.h"

namespace shardwise::detail {
namespace {

class MarkTable {
 public:
  std::shared_ptr<const StageMark> find(const at::Tensor& x) const {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(x.unsafeGetTensorImpl());
    return found == entries_.end() ? nullptr : found->second.mark;
  }

  void add(const at::Tensor& x, StageMark mark) {
    const std::lock_guard lock(mutex_);
    if (entries_.size() >= next_sweep_) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.tensor.expired(); });
      next_sweep_ = 2 * entries_.size();
    }
    entries_.insert_or_assign(
        x.unsafeGetTensorImpl(),
        Entry{WeakTensor(x.getIntrusivePtr()), std::make_shared<StageMark>(std::move(mark))});
  }

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct Entry {
    WeakTensor tensor;  // which keeps its key from being reused, but not its values alive
    std::shared_ptr<const StageMark> mark;
  };

  mutable std::mutex mutex_;
  std::unordered_map<const c10::TensorImpl*, Entry> entries_;
  size_t next_sweep_ = 0;
};

MarkTable& mark_table() {
  static MarkTable table;
  return table;
}

}  // namespace

std::shared_ptr<const StageMark> stage_mark(const at::Tensor& x) { return mark_table().find(x); }

bool is_on_other_stages(const at::Tensor& x) {
  if (!x.defined() || x.numel() > 0) return false;
  const auto mark = stage_mark(x);
  return mark && !mark->is_here();
}

void place_on_stages(const at::Tensor& x, StageMark mark) {
  if (!mark.is_here()) {
    std::vector<int64_t> shape = x.dim() == 0 ? std::vector<int64_t>(1) : x.sizes().vec();
    shape[0] = 0;
    if (x.grad().defined()) x.mutable_grad().reset();
    x.set_data(at::empty(shape, x.options()));
  }
  mark_table().add(x, std::move(mark));
}

void place_like(const at::Tensor& x, const at::Tensor& like) {
  const auto found = stage_mark(like);
  if (!found) return;
  StageMark mark = *found;
  mark.shape = x.sizes().vec();
  // One value for each row of an emptied weight stands for one for each row that it had.
  if (x.dim() == 1 && is_on_other_stages(like)) mark.shape[0] = found->shape[0];
  place_on_stages(x, std::move(mark));
}

void require_on_this_stage(const at::Tensor& weight) {
  if (!is_on_other_stages(weight)) return;
  const auto mark = stage_mark(weight);
  throw InvalidArgument(concat("the layer's weight is on stage ", join(mark->holders, " and "),
                               ", and this is stage ", mark->own_stage,
                               "; call it only from a PipelineLayer that lists it in `modules`"));
}

void refuse_if_placed(const at::Tensor& x, const std::string& call) {
  if (!stage_mark(x)) return;
  throw ConfigError(call + ": the model is already divided into stages; make the Pipeline after " +
                    call);
}

}  // namespace shardwise::detail
