// Collectives on values that are not one tensor.

#include <ATen/Functions.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include "parallel/collectives/arguments.h"
#include "parallel/collectives/gather.h"
#include "parallel/collectives/reduce.h"
#include "shardwise/parallel/collectives.h"

namespace shardwise {
namespace {

std::vector<char> pickle(const c10::IValue& value, const Group& group) {
  try {
    return torch::jit::pickle_save(value);
  } catch (const std::exception& error) {
    group.communicator().fail_call(
        "all_gather_object", "the value cannot be pickled (" + detail::first_line(error) +
                                 "); pass numbers, strings, tensors, or lists and dicts of them");
  }
}

/// The most values of a dictionary that travel together.
constexpr int64_t kBatchValues = 1 << 19;

/// Replaces each of the flat `parts` with its mean over the ranks, in one all-reduce on `device`.
void average_in_float64(detail::CallContext& call, const std::vector<at::Tensor>& parts,
                        at::Device device) {
  const auto options = at::dtype(at::kDouble).device(device);
  std::vector<at::Tensor> wide = {at::empty({0}, options)};
  for (const at::Tensor& part : parts) wide.push_back(part.to(options));
  const at::Tensor all = detail::all_reduce_(call, at::cat(wide), ReduceOp::Mean);
  int64_t offset = 0;
  for (const at::Tensor& part : parts) {
    part.copy_(all.narrow(0, offset, part.numel()));
    offset += part.numel();
  }
}

}  // namespace

std::vector<c10::IValue> all_gather_object(const c10::IValue& value, const Group& group) {
  std::vector<char> pickled = pickle(value, group);
  const auto parts = group.communicator().run(
      "all_gather_object", std::ssize(pickled), [&](detail::CallContext& call) {
        return detail::all_gather_list(
            call, at::from_blob(pickled.data(), {std::ssize(pickled)}, at::kByte).clone());
      });
  std::vector<c10::IValue> values;
  for (const at::Tensor& part : parts) {
    const auto* bytes = static_cast<const char*>(part.data_ptr());
    values.push_back(torch::jit::pickle_load(std::vector<char>(bytes, bytes + part.numel())));
  }
  return values;
}

std::map<std::string, at::Tensor> reduce_dict(const std::map<std::string, at::Tensor>& values,
                                              const Group& group) {
  int64_t bytes = 0;
  for (const auto& entry : values) bytes += detail::value_bytes(entry.second);
  return group.communicator().run("reduce_dict", bytes, [&](detail::CallContext& call) {
    // If any entry is on a GPU, the all-reduce runs there, so that the host never waits for it.
    at::Device device = at::kCPU;
    std::vector<std::string> entries;
    for (const auto& [key, value] : values) {
      detail::check_tensor(value);
      detail::require(!value.is_complex(), "`", key, "` is complex; pass view_as_real() of it");
      if (!value.is_cpu()) device = value.device();
      entries.push_back(detail::concat(key, " ", value.sizes()));
    }
    call.signature.contents = "{" + detail::join(entries) + "}";

    std::map<std::string, at::Tensor> means;
    std::vector<at::Tensor> batch;
    int64_t batch_values = 0;
    for (const auto& [key, value] : values) {
      const auto dtype = value.is_floating_point() ? value.scalar_type() : at::kDouble;
      means[key] = at::empty(value.sizes(), value.options().dtype(dtype)).copy_(value);
      for (const at::Tensor& part : means[key].view(-1).split(kBatchValues)) {
        if (batch_values + part.numel() > kBatchValues) {
          average_in_float64(call, std::exchange(batch, {}), device);
          batch_values = 0;
        }
        batch.push_back(part);
        batch_values += part.numel();
      }
    }
    average_in_float64(call, batch, device);
    return means;
  });
}

}  // namespace shardwise
