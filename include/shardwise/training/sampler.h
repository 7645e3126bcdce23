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
  /// Indices into the dataset. There may be none, if the batch is smaller than the group.
  std::vector<size_t> indices;
  /// Where they start in the whole batch.
  size_t offset;
  /// The number of samples in the whole batch.
  size_t whole_size;

  /// The whole batch's size. A data loader's `drop_last` reads it, so all ranks decide the same.
  size_t size() const { return whole_size; }
  /// What a dataset's `get_batch` takes.
  operator c10::ArrayRef<size_t>() const { return indices; }
};

/// A `torch::data` sampler whose batch size is the global one. Every layout sees the same whole
/// batches, and each rank of the data group gets a contiguous slice of each. Nothing is padded or
/// repeated, and all ranks take the same number of steps. It does not communicate. Copies of a
/// sampler share one position, so you can query yours while the loader uses its own.
///
///     sw::DataSampler sampler(*dataset.size(), groups.data(), /*seed=*/0);
///     auto loader = torch::data::make_data_loader(sw::AllowEmpty(dataset), sampler, global_batch);
class DataSampler : public torch::data::samplers::Sampler<BatchShare> {
 public:
  /// A position in the data. It means the same on every layout.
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
  /// Starts the next epoch, unless `next` has not been called since construction or `seek`. A
  /// loader calls it each time that it is iterated.
  void reset(std::optional<size_t> new_size = std::nullopt) override;

  /// Where the next batch starts. A loader with workers asks for batches ahead of the training.
  Position position() const;
  /// Resumes from `position`.
  void seek(Position position);

  /// Saves the position.
  void save(torch::serialize::OutputArchive& archive) const override;
  /// Resumes from a saved position. The number of samples and the seed must equal the saved ones.
  void load(torch::serialize::InputArchive& archive) override;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Wraps a dataset of stacked examples, so that an empty list of indices gives tensors with zero
/// rows. The stock `Stack` throws instead, which would stop a rank whenever the last batch is
/// smaller than the data group.
template <typename Dataset>
class AllowEmpty
    : public torch::data::datasets::BatchDataset<AllowEmpty<Dataset>, typename Dataset::BatchType> {
 public:
  /// `dataset` must not be empty, because an empty batch takes its shapes from the first sample.
  explicit AllowEmpty(Dataset dataset) : dataset_(std::move(dataset)) {}

  /// The dataset's batch or, for an empty list of indices, a batch with zero rows.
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
