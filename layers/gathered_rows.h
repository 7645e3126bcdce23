#pragma once

#include <c10/core/InferenceMode.h>

#include "layers/data_shard.h"

namespace shardwise::detail {

/// While it lives, a tensor that is split over `data` is whole in place, and frozen. If it has been
/// changed by then, this rank keeps the changes to its own rows.
class GatheredRows {
 public:
  GatheredRows(at::Tensor tensor, const DataShard& shard)
      : tensor_(std::move(tensor)),
        first_row_(shard.first_row()),
        was_frozen_(!tensor_.requires_grad()) {
    const c10::InferenceMode as_it_was_made(tensor_.is_inference());
    shard_ = tensor_.detach();
    const at::Tensor whole = shard.gather(shard_);
    tensor_.set_requires_grad(false).set_data(whole);
    if (!tensor_.is_inference()) version_ = tensor_._version();
  }
  GatheredRows(const GatheredRows&) = delete;
  GatheredRows& operator=(const GatheredRows&) = delete;

  ~GatheredRows() {
    const c10::InferenceMode as_it_was_made(tensor_.is_inference());
    const at::Tensor own = tensor_.detach().narrow(0, first_row_, shard_.size(0));
    if (own.dtype() != shard_.dtype() || own.device() != shard_.device()) {
      shard_ = own.clone();
    } else if (!version_ || *version_ != tensor_._version()) {
      shard_.copy_(own);
    }
    tensor_.set_data(shard_);
    tensor_.set_requires_grad(!was_frozen_);
  }

 private:
  at::Tensor tensor_;
  at::Tensor shard_;
  int64_t first_row_;
  bool was_frozen_;
  std::optional<int64_t> version_;
};

}  // namespace shardwise::detail
