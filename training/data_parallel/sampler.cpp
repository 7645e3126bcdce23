#include "shardwise/training/sampler.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Functions.h>
#include <torch/serialize/archive.h>

#include "shardwise/errors.h"
#include "shardwise/parallel/partition.h"
#include "util/text.h"

namespace shardwise {

struct DataSampler::State {
  int64_t samples;
  int rank;
  int ranks;
  std::optional<uint64_t> seed;
  Position position = {};
  bool asked = false;     // whether `next` was called since the position was set
  at::Tensor order = {};  // of this epoch, once it is needed

  size_t index_at(int64_t place) {
    if (!seed) return place;
    if (!order.defined()) {
      // The generator uses only a seed's low 32 bits, so the high ones are folded in.
      const uint64_t mixed = *seed * 0x9e3779b97f4a7c15 + position.epoch * 0xd1b54a32d192ed03;
      order = at::randperm(samples, at::detail::createCPUGenerator(mixed ^ mixed >> 32), at::kLong);
    }
    return order.data_ptr<int64_t>()[place];
  }

  /// What a saved position is relative to.
  std::string identity() const {
    return detail::concat(samples, " samples ",
                          seed ? detail::concat("with seed ", *seed) : "in order");
  }
};

DataSampler::DataSampler(size_t samples, const Group& data, std::optional<uint64_t> seed)
    : state_(std::make_shared<State>(
          State{static_cast<int64_t>(samples), data.rank(), data.size(), seed})) {}

std::optional<BatchShare> DataSampler::next(size_t global_batch) {
  if (global_batch == 0) throw Error("DataSampler: give a batch size of 1 or more");
  State& state = *state_;
  state.asked = true;
  const auto left = static_cast<size_t>(state.samples - state.position.sample);
  const auto whole = static_cast<int64_t>(std::min(global_batch, left));
  if (whole == 0) return std::nullopt;

  const Partition partition = Partition::even(whole, state.ranks);
  const int64_t offset = partition.offset(state.rank);
  BatchShare share{{}, static_cast<size_t>(offset), static_cast<size_t>(whole)};
  for (int64_t i = 0; i < partition.size(state.rank); ++i) {
    share.indices.push_back(state.index_at(state.position.sample + offset + i));
  }
  state.position.sample += whole;
  return share;
}

void DataSampler::reset(std::optional<size_t> new_size) {
  const Position next = state_->asked ? Position{state_->position.epoch + 1, 0} : state_->position;
  if (new_size) state_->samples = static_cast<int64_t>(*new_size);
  seek(next);
}

DataSampler::Position DataSampler::position() const {
  const Position& now = state_->position;
  return now.sample > 0 && now.sample == state_->samples ? Position{now.epoch + 1, 0} : now;
}

void DataSampler::seek(Position position) {
  if (position.epoch < 0 || position.sample < 0 || position.sample > state_->samples) {
    throw Error(detail::concat("DataSampler: there is no sample ", position.sample, " of epoch ",
                               position.epoch, " in ", state_->samples,
                               " samples; resume with the same dataset as when it was saved"));
  }
  state_->position = position;
  state_->position = this->position();
  state_->asked = false;
  state_->order.reset();
}

void DataSampler::save(torch::serialize::OutputArchive& archive) const {
  archive.write("epoch", c10::IValue(position().epoch));
  archive.write("sample", c10::IValue(position().sample));
  archive.write("data", c10::IValue(state_->identity()));
}

void DataSampler::load(torch::serialize::InputArchive& archive) {
  const auto read = [&](const char* key) {
    c10::IValue value;
    archive.read(key, value);
    return value;
  };
  const std::string saved = read("data").toStringRef();
  if (saved != state_->identity()) {
    throw Error("DataSampler: the position was saved for " + saved + ", but this sampler has " +
                state_->identity() + "; make it as before, or call seek()");
  }
  seek({read("epoch").toInt(), read("sample").toInt()});
}

}  // namespace shardwise
