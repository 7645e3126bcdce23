#include "training/checkpoint/optimizer_kinds.h"

#include <c10/util/Type.h>
#include <torch/optim.h>

#include <typeindex>

#include "shardwise/errors.h"
#include "shardwise/training/adamw.h"

namespace shardwise::detail {
namespace {

namespace optim = torch::optim;

OptionFields fields_of(optim::SGDOptions& o) {
  return {{"lr", &o.lr()},
          {"momentum", &o.momentum()},
          {"dampening", &o.dampening()},
          {"weight_decay", &o.weight_decay()},
          {"nesterov", &o.nesterov()}};
}
StateFields fields_of(optim::SGDParamState& s, const optim::SGDOptions&) {
  return {{{"momentum_buffer", &s.momentum_buffer(), true}}, nullptr};
}

/// Adam and AdamW.
template <typename Options>
OptionFields fields_of(Options& o) {
  return {
      {"lr", &o.lr()},   {"beta1", &std::get<0>(o.betas())},  {"beta2", &std::get<1>(o.betas())},
      {"eps", &o.eps()}, {"weight_decay", &o.weight_decay()}, {"amsgrad", &o.amsgrad()}};
}
template <typename State, typename Options>
StateFields fields_of(State& s, const Options& o) {
  StateFields fields = {{{"exp_avg", &s.exp_avg(), true},
                         {"exp_avg_sq", &s.exp_avg_sq(), true},
                         {"max_exp_avg_sq", &s.max_exp_avg_sq(), o.amsgrad()}},
                        &s.step()};
  if constexpr (requires { s.master(); }) fields.tensors.push_back({"master", &s.master(), false});
  return fields;
}

OptionFields fields_of(optim::RMSpropOptions& o) {
  return {{"lr", &o.lr()},
          {"alpha", &o.alpha()},
          {"eps", &o.eps()},
          {"weight_decay", &o.weight_decay()},
          {"momentum", &o.momentum()},
          {"centered", &o.centered()}};
}
StateFields fields_of(optim::RMSpropParamState& s, const optim::RMSpropOptions& o) {
  return {{{"square_avg", &s.square_avg(), true},
           {"momentum_buffer", &s.momentum_buffer(), o.momentum() > 0},
           {"grad_avg", &s.grad_avg(), o.centered()}},
          &s.step()};
}

OptionFields fields_of(optim::AdagradOptions& o) {
  return {{"lr", &o.lr()},
          {"lr_decay", &o.lr_decay()},
          {"weight_decay", &o.weight_decay()},
          {"initial_accumulator_value", &o.initial_accumulator_value()},
          {"eps", &o.eps()}};
}
StateFields fields_of(optim::AdagradParamState& s, const optim::AdagradOptions&) {
  return {{{"sum", &s.sum(), true}}, &s.step()};
}

template <typename Options, typename State>
OptimizerKind make_kind(const char* name) {
  return {.name = name,
          .options =
              [](optim::OptimizerOptions& options) {
                return fields_of(dynamic_cast<Options&>(options));
              },
          .state =
              [](optim::OptimizerParamState& state, const optim::OptimizerOptions& options) {
                return fields_of(dynamic_cast<State&>(state),
                                 dynamic_cast<const Options&>(options));
              },
          .new_state = []() -> std::unique_ptr<optim::OptimizerParamState> {
            return std::make_unique<State>();
          },
          .has_master_weights = std::is_same_v<State, AdamWParamState>,
          .keeps_gradients = std::is_same_v<State, optim::SGDParamState>,
          .needs_state = std::is_same_v<State, optim::AdagradParamState>};
}

}  // namespace

const OptimizerKind& kind_of(const optim::Optimizer& optimizer) {
  // By exact class: a derived one may have state that we cannot see.
  static const std::map<std::type_index, OptimizerKind> kKinds = {
      {typeid(AdamW), make_kind<optim::AdamWOptions, AdamWParamState>("AdamW")},
      {typeid(optim::AdamW), make_kind<optim::AdamWOptions, optim::AdamWParamState>("AdamW")},
      {typeid(optim::Adam), make_kind<optim::AdamOptions, optim::AdamParamState>("Adam")},
      {typeid(optim::SGD), make_kind<optim::SGDOptions, optim::SGDParamState>("SGD")},
      {typeid(optim::RMSprop),
       make_kind<optim::RMSpropOptions, optim::RMSpropParamState>("RMSprop")},
      {typeid(optim::Adagrad),
       make_kind<optim::AdagradOptions, optim::AdagradParamState>("Adagrad")}};
  const auto found = kKinds.find(typeid(optimizer));
  if (found != kKinds.end()) return found->second;
  throw CheckpointError(
      "the optimizer " + c10::demangle(typeid(optimizer).name()) +
      " is not supported; use sw::AdamW or the stock SGD, Adam, AdamW, RMSprop or "
      "Adagrad, or take the model alone");
}

}  // namespace shardwise::detail
