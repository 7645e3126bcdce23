// The promise, with stages: every layout and schedule trains as a stock one-process model does.

#include <random>

#include "support/shared_folder.h"
#include "support/stress.h"
#include "training/pipeline/staged_model.h"

namespace {

namespace nn = torch::nn;

struct StageSwitches {
  StagedOptions model;
  bool lora, int8, initialize;
  bool kernels;  // float32, at widths that reach the CPU kernels; otherwise float64
  bool resumes;  // in the middle, from a checkpoint, on another layout
};

void fill_matrix(const std::string&, const Tensor& whole) {
  if (whole.dim() == 2) nn::init::normal_(whole, 0, 1 / std::sqrt(whole.size(1)));
}

// With a large eps, the update still shows a wrong scale of the gradient.
const auto kAdamOptions = torch::optim::AdamWOptions(0.02).eps(0.1);

std::shared_ptr<StagedModel> make_twin(const StageSwitches& use) {
  torch::manual_seed(1);
  auto twin = std::make_shared<StagedModel>(use.model, nullptr);
  if (use.initialize) {
    for (const Tensor& parameter : sw::parameters(twin)) fill_matrix({}, parameter.detach());
  }
  auto layers = twin->named_children();
  if (use.int8) {
    const Tensor weight = layers["down1"]->as<nn::Linear>()->weight;
    const Tensor scales = weight.detach().abs().amax(1, true) / 127;
    const Tensor codes = (weight.detach() / scales).round().to(torch::kDouble);
    weight.set_requires_grad(false).set_data(codes * scales.to(torch::kDouble));
  }
  if (use.lora) {
    for (const Tensor& parameter : twin->parameters()) parameter.set_requires_grad(false);
    for (const char* name : {"down1", "up2"}) {
      auto* layer = layers[name]->as<nn::Linear>();
      layer->register_parameter(
          "lora_a",
          nn::init::kaiming_uniform_(torch::empty({2, layer->weight.size(1)}), std::sqrt(5)));
      layer->register_parameter("lora_b", torch::zeros({layer->weight.size(0), 2}));
    }
  }
  twin->to(doubles().device(), torch::kDouble);
  return twin;
}

struct StagedTraining {
  StagedTraining(const std::string& yaml, const StageSwitches& use) : groups(test_layout(yaml)) {
    torch::manual_seed(1);
    model = std::make_shared<StagedModel>(use.model, &groups);
    sw::fully_shard(model, groups);
    pipeline.emplace(model, model->layers(), groups);
    if (use.initialize) sw::initialize(model, fill_matrix);
    if (use.int8) sw::quantize(model, {"down1"});
    if (use.lora) sw::add_lora(model, {{"down1", 2, 3}, {"up2", 2, 3}});
    model->to(groups.device(), use.kernels ? torch::kFloat : torch::kDouble);
    sw::sync_parameters(model, groups);
    optimizer.emplace(sw::parameters(model), kAdamOptions);
    optimizer->shard_state(model, groups);
  }

  sw::ProcessGroupManager groups;
  std::shared_ptr<StagedModel> model;
  std::optional<sw::Pipeline> pipeline;
  std::optional<sw::AdamW> optimizer;
};

/// A step of fewer micro-batches than stages, one of more, and one of two calls.
void train_on_stages(const std::string& yaml, const std::string& other_yaml,
                     const StageSwitches& use) {
  const auto is_right = [&](const Tensor& ours, const Tensor& exact) {
    if (!use.kernels) return is_close(ours, exact);
    return is_close(ours.to(torch::kDouble), exact, 2e-5 * (1 + exact.abs().max().item<double>()));
  };
  const auto twin = make_twin(use);
  torch::optim::AdamW twin_optimizer(sw::parameters(twin), kAdamOptions);
  // Only a Pipeline seeds each layer's dropout.
  const sw::Pipeline twin_pipeline(twin, twin->layers(),
                                   sw::ProcessGroupManager::alone({}, doubles().device()));
  auto run = std::make_unique<StagedTraining>(yaml, use);

  int seed = 0;
  for (const std::vector<int>& calls : {std::vector{1}, {5}, {2, 3}}) {
    if (use.resumes && calls.size() == 2) {
      const SharedFolder folder;
      sw::save(folder.path(), run->model, *run->optimizer, run->groups);
      run = std::make_unique<StagedTraining>(other_yaml, use);
      sw::load(folder.path(), run->model, *run->optimizer, run->groups);
    }
    twin_optimizer.zero_grad();
    run->optimizer->zero_grad();
    for (const int micro_batches : calls) {
      const StagedStep step(micro_batches, use.model.vocabulary, ++seed);
      torch::manual_seed(seed);
      const Tensor expected = use.model.dropout > 0
                                  ? twin_pipeline.forward_backward(step.whole, step.count)
                                  : step.run_plainly(twin->layers());
      torch::manual_seed(seed);
      EXPECT_TRUE(
          is_right(run->pipeline->forward_backward(step.share_of(run->groups.data()), step.count),
                   expected));
    }
    sw::sync_gradients(run->model, run->groups);
    const auto gradients = sw::full_gradients(run->model, run->groups);
    for (const auto& item : twin->named_parameters()) {
      ASSERT_EQ(gradients.contains(item.key()), item->grad().defined()) << item.key();
      if (!item->grad().defined()) continue;
      EXPECT_TRUE(is_right(gradients[item.key()], item->grad())) << item.key();
    }
    const double norm = nn::utils::clip_grad_norm_(sw::parameters(twin), 1e300);
    for (const Tensor& parameter : sw::parameters(twin)) {
      if (parameter.requires_grad()) parameter.grad().mul_(std::min(1.0, 0.5 / (norm + 1e-6)));
    }
    EXPECT_NEAR(sw::clip_grad_norm(run->model, run->groups, 0.5), norm,
                use.kernels ? 2e-5 * norm : 1e-10);
    twin_optimizer.step();
    run->optimizer->step();
  }

  const auto state = sw::full_state(run->model, run->groups);
  for (const auto& item : twin->named_parameters()) {
    if (use.int8 && item.key() == "down1.weight")
      continue;  // codes, which the losses have shown right
    EXPECT_TRUE(is_right(state[item.key()], *item)) << item.key();
  }
  EXPECT_NO_THROW(sw::check_replicas(run->model, run->groups));
}

struct StageGrid {
  int data, stages, tensor;
};

std::vector<StageGrid> stage_grids() {
  std::vector<StageGrid> grids;
  const int ranks = world().size();
  for (int stages = 1; stages <= 4; ++stages) {
    for (int data = 1; data <= 3; ++data) {
      const int tensor = ranks / (stages * data);
      if (data * stages * tensor == ranks && tensor <= 3) grids.push_back({data, stages, tensor});
    }
  }
  return grids;
}

TEST(EveryLayout, StagesTrainToTheOneProcessParameters) {
  std::mt19937 random(world().size());
  const auto between = [&](int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random() % (most - least + 1));
  };
  const auto one_in = [&](int64_t cases) { return between(1, cases) == 1; };
  const auto yaml_of = [](const StageGrid& grid, const char* schedule, int64_t zero) {
    return c10::str("{data: ", grid.data, ", pipeline: ", grid.stages, ", tensor: ", grid.tensor,
                    ", pipeline_schedule: ", schedule, ", zero: ", zero, "}");
  };
  const auto grids = stage_grids();
  for (const StageGrid& grid : grids) {
    const int64_t first_zero = between(0, 3);
    for (int64_t run = 0; run < stress_count(world().size() > 4 ? 2 : 4, 16); ++run) {
      const char* schedule = run % 2 == 0 ? "1f1b" : "zero_bubble";
      const int64_t zero = grid.data > 1 ? (first_zero + run + run / 4) % 4 : 0;
      StageSwitches use{{between(3, 11), between(3, 8), between(1, 9), one_in(3) ? 0.25 : 0,
                         one_in(2), one_in(2)},
                        one_in(4),
                        one_in(4),
                        one_in(2),
                        one_in(4),
                        one_in(2)};
      if (use.kernels) use.model.width += 64;
      if (use.kernels) use.model.hidden += 512;
      if (zero == 1 && !use.kernels)
        use.model.hidden += 5500;  // stage 1 leaves small parameters alone
      const std::string yaml = yaml_of(grid, schedule, zero);
      const std::string other =
          yaml_of(grids[between(0, std::ssize(grids) - 1)], schedule, between(0, 3));
      SCOPED_TRACE(c10::str(yaml, use.resumes ? " then " + other : "", " run ", run, " dropout ",
                            use.model.dropout, " recompute ", use.model.recompute, " sequence ",
                            use.model.sequence_parallel, " lora ", use.lora, " int8 ", use.int8,
                            " kernels ", use.kernels));
      train_on_stages(yaml, other, use);
    }
  }
}

}  // namespace
