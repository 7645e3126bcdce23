// `recompute` against the plain call, on seeded mixes of inputs, module state, outputs and uses.

#include <random>

#include "support/tensors.h"

namespace {

namespace nn = torch::nn;
using Tensors = std::vector<Tensor>;

struct Batch {
  Tensor hidden, mask;
};

/// One program. All its choices follow from the seed, so it can be run with and without.
class Program {
 public:
  Program(int seed, bool recomputes) : random_(seed), recomputes_(recomputes) {
    torch::manual_seed(seed);
    model_.register_module("first", first_ = nn::Linear(4, 4));
    model_.register_module("second", second_ = nn::Linear(4, 4));
    model_.register_module("spare", spare_ = nn::Linear(4, 4));
    model_.register_module("norm", norm_);
    model_.register_module("drop", drop_);
    average_ = model_.register_buffer("average", torch::ones({4}));
    table_ = model_.register_buffer("table", torch::rand({4}));
    model_.to(torch::kDouble);
    model_.train(pick(4) != 0);
    for (const Tensor& parameter : model_.parameters()) {
      parameter.register_hook([this](const Tensor&) { ++hook_calls_; });
      parameter.set_requires_grad(pick(4) != 0);
    }
    for (int& choice : steps_) choice = pick(8);
    for (int& choice : outputs_) choice = pick(12);
  }

  /// Everything that the program can see: outputs, gradients, buffers and the next random number.
  Tensors run() {
    const Tensor leaf = torch::randn({3, 4}, torch::kDouble).set_requires_grad(pick(4) != 0);
    const Tensor x = pick(2) == 0 ? leaf : first_(leaf);
    captured_ = x.cos();
    Tensors outputs;
    for (int call = pick(2); call < 2; ++call) {
      const Batch batch{x.tanh(), torch::rand({3, 4}, torch::kDouble)};
      const std::map<std::string, Tensor> named = {{"x", x}};
      const auto function = [this](auto&... given) { return body(given...); };
      const Tensors more =
          recomputes_ ? sw::recompute(function, x, batch, named) : body(x, batch, named);
      outputs.insert(outputs.end(), more.begin(), more.end());
    }
    Tensors seen;
    for (const Tensor& output : outputs) {
      seen.push_back(output.detach().clone());
      seen.push_back(torch::tensor({output.requires_grad(), output.is_leaf()}));
    }
    differentiate(outputs, leaf, seen);
    seen.push_back(leaf.grad());
    for (const Tensor& parameter : model_.parameters()) seen.push_back(parameter.grad());
    for (const Tensor& buffer : model_.buffers()) seen.push_back(buffer);
    seen.push_back(torch::tensor(hook_calls_));
    seen.push_back(torch::rand({1}));
    return seen;
  }

 private:
  int pick(int choices) { return static_cast<int>(random_() % choices); }

  Tensor step(int kind, const Tensor& y, const Batch& batch) {
    const auto inner = [this](const Tensor& given) { return drop_(second_(given)).sin(); };
    switch (kind) {
      case 0:
        return second_(y + batch.hidden * batch.mask).tanh();
      case 1:
        return norm_(y);
      case 2:
        return drop_(y) + torch::dropout(y, 0.3, true);
      case 3:
        return y * captured_;
      case 4:  // state that is written, and then read
        return y + average_.lerp_(y.detach().mean(0), 0.5);
      case 5:
        return recomputes_ ? sw::recompute(inner, y) : inner(y);
      case 6:
        return y.detach() + batch.mask.mul_(2);
      default:
        return first_(y);
    }
  }

  Tensors body(const Tensor& x, const Batch& batch, const std::map<std::string, Tensor>& named) {
    Tensor y = x * named.at("x");
    // Step 6 changes the mask, which step 0 saves, so each gets its own.
    for (const int kind : steps_) {
      y = step(kind, y, kind == 0 ? Batch{batch.hidden, batch.mask.clone()} : batch);
    }
    y = y + 1;
    const Tensors kinds = {
        y,     y.t(),  y.slice(1, 1), spare_(y),  (y * 0).sum().sqrt(), x,
        x.t(), table_, second_->bias, y.detach(), y.argmax(),           batch.hidden};
    Tensors outputs;
    for (const int kind : outputs_) outputs.push_back(kinds[kind]);
    return outputs;
  }

  void differentiate(const Tensors& outputs, const Tensor& leaf, Tensors& seen) {
    // `spare` saves y, so then the plain call does not allow this change either.
    const bool changes_in_place = pick(2) == 0 && std::ranges::count(outputs_, 3) == 0;
    for (size_t i = 0; changes_in_place && i < outputs.size(); ++i) {
      if (outputs_[i % outputs_.size()] <= 2) outputs[i].mul_(1.5);
    }
    Tensor loss = (leaf * captured_).sum();
    for (size_t i = 0; i < outputs.size(); ++i) {
      // Kind 4 has a gradient of NaN, which must not matter while it is only logged.
      const bool is_used = pick(3) != 0 && outputs_[i % outputs_.size()] != 4;
      if (is_used) loss = loss + (outputs[i].square() * torch::rand(outputs[i].sizes())).sum();
    }
    const int use = pick(4);
    if (!loss.requires_grad()) return;
    if (use == 0) loss.backward({}, /*retain_graph=*/true);
    if (use >= 2 && leaf.requires_grad()) {
      const Tensor gradient = torch::autograd::grad({loss}, {leaf}, {}, true, use == 3)[0];
      seen.push_back(gradient.detach());
      if (use == 3) loss = loss + gradient.square().sum();
    }
    loss.backward();
  }

  std::mt19937 random_;
  bool recomputes_;
  nn::Module model_;
  nn::Linear first_{nullptr}, second_{nullptr}, spare_{nullptr};
  nn::BatchNorm1d norm_{4};
  sw::Dropout drop_{0.25};
  Tensor average_, table_, captured_;
  std::array<int, 3> steps_{}, outputs_{};
  int hook_calls_ = 0;
};

TEST(RecomputeProperty, AProgramSeesWhatItSeesWithThePlainCall) {
  int gradients = 0;
  for (int seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(c10::str("seed ", seed));
    const Tensors plain = Program(seed, false).run();
    Tensors again;
    ASSERT_NO_THROW(again = Program(seed, true).run());
    ASSERT_EQ(again.size(), plain.size());
    for (size_t i = 0; i < plain.size(); ++i) {
      ASSERT_EQ(again[i].defined(), plain[i].defined()) << i;
      if (!plain[i].defined()) continue;
      const double size = std::max(1.0, plain[i].to(torch::kDouble).norm().item<double>());
      ASSERT_TRUE(is_close(again[i], plain[i], 1e-10 * size)) << i;
      gradients += plain[i].dim() == 2 && plain[i].sizes() == at::IntArrayRef{4, 4} ? 1 : 0;
    }
  }
  EXPECT_GT(gradients, 200);
}

}  // namespace
