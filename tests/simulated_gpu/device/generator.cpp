#include "simulated_gpu/device/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Functions.h>
#include <ATen/core/PhiloxRNGEngine.h>

#include "simulated_gpu/device/streams.h"

namespace simulated {
namespace {

class DeviceGenerator final : public c10::GeneratorImpl {
 public:
  explicit DeviceGenerator(c10::Device device)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return current_seed();
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(state_), "simulated GPU: the RNG state has a wrong size");
    std::memcpy(&state_, bytes.data(), sizeof(state_));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::Tensor bytes = at::empty({sizeof(state_)}, at::kByte);
    std::memcpy(bytes.data_ptr(), &state_, sizeof(state_));
    return bytes.getIntrusivePtr();
  }

 private:
  GeneratorImpl* clone_impl() const override {
    auto* copy = new DeviceGenerator(device());
    copy->state_ = state_;
    return copy;
  }

  struct {
    uint64_t seed;
    uint64_t offset;
  } state_ = {c10::default_rng_seed_val, 0};
};

}  // namespace

at::Generator make_generator(c10::Device device) {
  return at::make_generator<DeviceGenerator>(resolve(device));
}

const at::Generator& default_generator(c10::Device device) {
  static const std::vector<at::Generator> all = [] {
    std::vector<at::Generator> made(device_count());
    for (size_t i = 0; i < made.size(); ++i) {
      made[i] = make_generator({c10::kCUDA, static_cast<c10::DeviceIndex>(i)});
    }
    return made;
  }();
  return all[resolve(device).index()];
}

at::Generator next_draws(at::Generator generator) {
  TORCH_CHECK(generator.device().is_cuda(),
              "simulated GPU: a CUDA tensor needs a CUDA generator, not one on ",
              generator.device());
  const std::lock_guard lock(generator.mutex());
  const uint64_t offset = generator.get_offset();
  generator.set_offset(offset + 4);
  return at::detail::createCPUGenerator(at::Philox4_32(generator.current_seed(), 0, offset)());
}

}  // namespace simulated
