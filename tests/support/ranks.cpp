#include "support/ranks.h"

#include <ATen/CPUGeneratorImpl.h>

#include "support/process.h"

namespace {

std::optional<sw::ProcessGroupManager> manager;

std::string setting(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : fallback;
}

}  // namespace

sw::Layout test_layout(const std::string& yaml) {
  sw::Layout layout = sw::Layout::from_yaml("parallel: " + yaml);
  layout.backend = setting("SHARDWISE_TEST_BACKEND", "auto");
  layout.device = test_device() == "cpu" ? "cpu" : "cuda";
  layout.share_gpus = true;
  layout.timeout_seconds = std::min(layout.timeout_seconds, 120.0);
  return layout;
}

const sw::ProcessGroupManager& shared_groups() { return manager.value(); }

std::vector<std::string> group_names() {
  if (world().size() == 4) return {"world", "tensor", "data"};
  return {"world"};
}

torch::TensorOptions doubles() {
  return torch::dtype(torch::kDouble).device(shared_groups().device());
}

Tensor random_tensor(at::IntArrayRef shape, int64_t seed) {
  return torch::randn(shape, at::detail::createCPUGenerator(seed), torch::kDouble).to(doubles());
}

Tensor values(const torch::detail::TensorDataContainer& data) {
  return torch::tensor(data, doubles());
}

int main(int argc, char** argv) {
  manager.emplace(
      test_layout(setting("WORLD_SIZE", "1") == "4" ? "{tensor: 2}" : "{tensor: auto}"));
  GTEST_FLAG_SET(brief, true);
  testing::InitGoogleMock(&argc, argv);
  const int result = RUN_ALL_TESTS();
  manager.reset();
  return testing::UnitTest::GetInstance()->test_to_run_count() == 0 ? 1 : result;
}
