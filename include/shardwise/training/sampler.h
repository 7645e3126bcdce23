#pragma once

#include <torch/data/datasets/base.h>
#include <torch/data/example.h>
#include <torch/data/samplers/base.h>

#include <memory>
#include <optional>
#include <vector>

#include "shardwise/parallel/group.h"

namespace shardwise {

/// This rank's part of one whole batch.
struct BatchShare {
  /// Into the dataset. There may be none, if the batch is smaller than the group.
  std::vector<size_t> indices;
  /// Where they start in the whole batch.
  size_t offset;
  /// The number of samples in the whole batch.
  size_t whole_size;

  /// The whole batch's size. A data loader goes by it, so every rank's keeps or drops alike.
  size_t size() const { return whole_size; }
  /// What a dataset's `get_batch` takes.
  operator c10::ArrayRef<size_t>() const { return indices; }
};

/// A `torch::data` sampler whose batch size is the global one. Every layout sees the same whole
/// batches, dealt out in order over the data group. Nothing is padded or repeated, and all ranks
/// take the same number of steps. It does not communicate. Copies share one position, so keep one
/// to ask while the loader has another.
///
///     sw::DataSampler sampler(*dataset.size(), groups.data(), /*seed=*/0);
///     auto loader = torch::data::make_data_loader(sw::AllowEmpty(dataset), sampler, global_batch);
class DataSampler : public torch::data::samplers::Sampler<BatchShare> {
 public:
  /// A place in the data. It means the same on every layout.
  struct Position {
    int64_t epoch = 0;   ///< Counted from 0.
    int64_t sample = 0;  ///< How many of the epoch's samples have been handed out.
    /// Whether the epoch and the sample are the same in both.
    bool operator==(const Position&) const = default;
  };

  /// With a seed, each epoch is shuffled anew; without, samples come in order.
  DataSampler(size_t samples, const Group& data, std::optional<uint64_t> seed = std::nullopt);

  /// This rank's part of the next `global_batch` samples; nothing once the epoch is over.
  std::optional<BatchShare> next(size_t global_batch) override;
  /// Moves on to the next epoch, unless nothing was asked for since construction or `seek`.
  /// A loader calls it each time that it is iterated.
  void reset(std::optional<size_t> new_size = std::nullopt) override;

  /// Where the next batch starts. A loader with workers asks for batches ahead of the training.
  Position position() const;
  /// Goes on from `position`.
  void seek(Position position);

  /// Saves the position.
  void save(torch::serialize::OutputArchive& archive) const override;
  /// Goes on from a saved position. The number of samples and the seed must be the saved ones.
  void load(torch::serialize::InputArchive& archive) override;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Wraps a dataset of stacked examples so that no indices give tensors of no rows. The stock
/// `Stack` throws there, which would end one rank on a last batch smaller than the data group.
template <typename Dataset>
class AllowEmpty
    : public torch::data::datasets::BatchDataset<AllowEmpty<Dataset>, typename Dataset::BatchType> {
 public:
  /// `dataset` must have a sample, since the first gives an empty batch its shapes.
  explicit AllowEmpty(Dataset dataset) : dataset_(std::move(dataset)) {}

  /// The dataset's batch, or for no indices its first sample cut to no rows.
  typename Dataset::BatchType get_batch(c10::ArrayRef<size_t> indices) override {
    if (!indices.empty()) return dataset_.get_batch(indices);
    auto batch = dataset_.get_batch(std::vector<size_t>{0});
    batch.data = batch.data.narrow(0, 0, 0);
    if constexpr (requires { batch.target; }) batch.target = batch.target.narrow(0, 0, 0);
    return batch;
  }
  /// The dataset's number of samples.
  std::optional<size_t> size() const override { return dataset_.size(); }

 private:
  Dataset dataset_;
};

}  // namespace shardwise
