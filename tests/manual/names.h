#pragma once

// What the manual's fragments use without declaring it. They are compiled, and never linked.

#include <shardwise/models/causal_lm.h>
#include <shardwise/parallel/c10d_backend.h>
#include <torch/csrc/autograd/profiler_kineto.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include <iostream>

namespace sw = shardwise;

struct MyModel : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x);
};

extern sw::Layout layout;
extern sw::ProcessGroupManager groups;
extern sw::Group group;
extern sw::Partition partition, batch_partition, sequence_partition;
extern std::shared_ptr<MyModel> model, block;
extern sw::ColumnParallelLinear head;
extern sw::AdamW optimizer;
extern sw::DataSampler sampler;
extern torch::data::datasets::MapDataset<torch::data::datasets::TensorDataset,
                                         torch::data::transforms::Stack<torch::data::TensorExample>>
    dataset;
extern torch::nn::LayerNormOptions options;
extern torch::Tensor x, targets, mask, loss, first_loss, second_loss, token_losses;
extern int64_t width, channels, dim, rank, step;
std::shared_ptr<MyModel> make_model(const sw::ProcessGroupManager& groups);
std::vector<sw::PipelineLayer> make_layers(MyModel& model);
std::vector<sw::MicroBatch> make_micro_batches(const sw::Group& data);
void other_work();
void train_one_step();
