#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <functional>
#include <tuple>
#include <type_traits>
#include <vector>

namespace shardwise {
namespace detail {

/// Runs the user's function, and returns the tensors of its result.
using TensorFunction = std::function<std::vector<at::Tensor>()>;
/// `inputs` are the tensors that could be found among the function's arguments.
std::vector<at::Tensor> recompute_tensors(TensorFunction function,
                                          const std::vector<at::Tensor>& inputs);

/// A callable or a holder is stored by value, and a bare module by its address.
template <typename Function>
auto store_function(Function&& function) {
  if constexpr (std::is_base_of_v<torch::nn::Module, std::remove_cvref_t<Function>>) {
    static_assert(std::is_lvalue_reference_v<Function>, "the module must outlive backward");
    return &function;
  } else {
    return std::decay_t<Function>(std::forward<Function>(function));
  }
}

template <typename Stored, typename... Inputs>
auto call_stored(Stored& stored, Inputs&... inputs) {
  if constexpr (requires { stored->forward(inputs...); }) {
    return stored->forward(inputs...);
  } else {
    return stored(inputs...);
  }
}

/// Calls `visit` on each defined tensor in a tensor, or in vectors, tuples and optionals of them.
template <typename Value, typename Visit>
void for_each_tensor(Value& value, const Visit& visit) {
  if constexpr (std::is_same_v<Value, at::Tensor>) {
    if (value.defined()) visit(value);
  } else if constexpr (std::is_same_v<Value, std::optional<at::Tensor>>) {
    if (value) for_each_tensor(*value, visit);
  } else if constexpr (std::is_same_v<Value, std::vector<at::Tensor>>) {
    for (at::Tensor& item : value) for_each_tensor(item, visit);
  } else if constexpr (requires { std::tuple_size<Value>::value; }) {
    std::apply([&](auto&... items) { (for_each_tensor(items, visit), ...); }, value);
  }
}

/// Whether `for_each_tensor` finds every tensor that a `Value` may hold.
template <typename Value>
constexpr bool kIsTraversable = std::is_arithmetic_v<Value> || std::is_same_v<Value, at::Tensor> ||
                                std::is_same_v<Value, std::optional<at::Tensor>> ||
                                std::is_same_v<Value, std::vector<at::Tensor>>;
template <typename... Items>
inline constexpr bool kIsTraversable<std::tuple<Items...>> = (kIsTraversable<Items> && ...);
template <typename First, typename Second>
inline constexpr bool kIsTraversable<std::pair<First, Second>> =
    kIsTraversable<First> && kIsTraversable<Second>;

template <typename Value>
std::vector<at::Tensor> tensors_in(Value& value) {
  std::vector<at::Tensor> tensors;
  for_each_tensor(value, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  return tensors;
}

template <typename Value>
void replace_tensors(Value& value, const std::vector<at::Tensor>& tensors) {
  size_t next = 0;
  for_each_tensor(value, [&](at::Tensor& tensor) { tensor = tensors.at(next++); });
}

}  // namespace detail

/// Activation checkpointing: returns `function(inputs...)` without saving its activations. Backward
/// runs it again, with the same RNG state and autocast state. `function` is a callable, a module, a
/// holder or a pointer to a module. It returns a tensor, or a vector or tuple of them.
///
/// The values and gradients are those of the plain call, and tensors that it updates, such as
/// running statistics, are updated once. Whatever it captures by reference must live until
/// backward. Backward throws if the second run would differ from the first, as after a change to a
/// tensor that it reads, or after `eval()`.
///
///     x = sw::recompute(block, x);
template <typename Function, typename... Inputs>
auto recompute(Function&& function, const Inputs&... inputs) {
  auto stored = detail::store_function(std::forward<Function>(function));
  std::tuple<std::decay_t<const Inputs>...> arguments(inputs...);
  const auto call = [](auto& callee, auto& values) {
    return std::apply([&](auto&... each) { return detail::call_stored(callee, each...); }, values);
  };
  if (!c10::GradMode::is_enabled()) return call(stored, arguments);

  // The first run's result is the template for ours, with its tensors replaced.
  using Result = decltype(call(stored, arguments));
  static_assert(detail::kIsTraversable<Result>, "return a tensor, or a vector or tuple of them");
  const auto first = std::make_shared<std::optional<Result>>();
  const auto outputs = detail::recompute_tensors(
      [stored, arguments, call, slot = std::weak_ptr(first)]() mutable {
        auto values = arguments;
        Result result = call(stored, values);
        if (const auto wanted = slot.lock()) *wanted = result;
        return detail::tensors_in(result);
      },
      detail::tensors_in(arguments));
  Result result = std::move(**first);
  detail::replace_tensors(result, outputs);
  return result;
}

}  // namespace shardwise
