#include "layers/archive.h"

#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

constexpr const char* kPartKey = "shardwise_part";
constexpr const char* kWholeLayer = "the whole layer";

std::string describe_part(const Split& split) {
  if (split.group.size() == 1) return kWholeLayer;
  return concat("part ", split.group.rank(), " of ", split.partition, " along dim ", split.dim,
                split.segments.size() > 1 ? " fused " + join(split.segments, ":") : "");
}

}  // namespace

void note_part(torch::serialize::OutputArchive& archive, const Split& split) {
  if (split.group.size() > 1) archive.write(kPartKey, c10::IValue(describe_part(split)));
}

void check_part(torch::serialize::InputArchive& archive, const torch::nn::Module& layer,
                const Split& split, const std::string& label) {
  c10::IValue note;
  const std::string saved = archive.try_read(kPartKey, note) ? note.toStringRef() : kWholeLayer;
  if (saved != describe_part(split)) {
    throw CheckpointError(concat("torch::load into ", label, ": the file holds ", saved,
                                 ", but this rank holds ", describe_part(split),
                                 "; use sw::save and sw::load, which suit any layout"));
  }
  for (const auto& parameter : layer.named_parameters(/*recurse=*/false)) {
    at::Tensor stored;
    archive.read(parameter.key(), stored);
    if (stored.sizes() == parameter->sizes()) continue;
    throw CheckpointError(concat("torch::load into ", label, ": `", parameter.key(),
                                 "` has the shape ", stored.sizes(), " in the file, but ",
                                 parameter->sizes(), " here; build the layer as it was saved"));
  }
}

}  // namespace shardwise::detail
