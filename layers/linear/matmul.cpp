#include "layers/linear/matmul.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <c10/util/accumulate.h>

#include "layers/linear/autocast.h"
#include "layers/linear/cpu_matmul.h"
#include "layers/needs_grad.h"
#include "layers/weight_grad_queue.h"

namespace shardwise::detail {
namespace {

using at::Tensor;

/// ATen multiplies int8 codes only after they have been copied to the other operand's dtype.
Tensor for_aten(const Tensor& weight, const Tensor& x) {
  return weight.scalar_type() == at::kChar ? weight.to(x.scalar_type()) : weight;
}

bool is_tracked(const Tensor& x) { return needs_grad(x) || has_tangent(x); }

/// ATen's float32 product of 16-bit operands. Only CUDA has one, and it has no derivative.
Tensor aten_float32_product(const Tensor& a, const Tensor& b) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto widened = [&] { return a.to(at::kFloat).mm(b.to(at::kFloat)); };
  if (!a.is_cuda() || is_tracked(a) || is_tracked(b)) return widened();
  try {
    return at::mm(a, b, at::kFloat);
  } catch (const c10::Error&) {
    if (a.scalar_type() != at::kBFloat16) throw;
    return widened();  // GPUs before compute capability 8.0 lack it for bfloat16
  }
}

Tensor new_cpu_product(const Tensor& a, const Tensor& b, const Tensor& bias, at::ScalarType dtype) {
  Tensor out = at::empty({a.size(0), b.size(1)}, a.options().dtype(dtype));
  cpu_matmul_out(out, a, b, bias, /*accumulate=*/false);
  return out;
}

Tensor product(const Tensor& a, const Tensor& b, Sums sums) {
  const at::ScalarType dtype = sums == Sums::Float32 ? at::kFloat : a.scalar_type();
  if (suits_cpu_matmul(a, b, {}, dtype)) return new_cpu_product(a, b, {}, dtype);
  return sums == Sums::Float32 ? aten_float32_product(a, b) : a.mm(for_aten(b, a));
}

void product_out(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& bias,
                 bool accumulate) {
  if (suits_cpu_matmul(a, b, bias, out.scalar_type())) {
    return cpu_matmul_out(out, a, b, bias, accumulate);
  }
  if (bias.defined()) accumulate ? out.add_(bias) : out.copy_(bias);
  const bool adds = accumulate || bias.defined();
  if (out.dtype() == a.dtype() || a.dtype() != b.dtype()) {  // ATen refuses the latter
    out.addmm_(a, for_aten(b, a), /*beta=*/adds ? 1 : 0);
  } else {
    adds ? out.add_(aten_float32_product(a, b)) : out.copy_(aten_float32_product(a, b));
  }
}

}  // namespace

// `reshape({-1, n})` is ambiguous for an empty tensor.
Tensor as_rows(const Tensor& x) {
  if (x.dim() == 2) return x;
  return x.reshape({c10::multiply_integers(x.sizes().slice(0, x.dim() - 1)), x.size(-1)});
}

Tensor from_rows(const Tensor& rows, const Tensor& like) {
  if (like.dim() == 2) return rows;
  at::DimVector shape(like.sizes());
  shape.back() = rows.size(1);
  return at::_unsafe_view(rows, shape);
}

Tensor forward_matmul(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (!x.is_cpu()) return at::linear(x, for_aten(weight, x), bias);
  const Tensor rows = as_rows(autocast(x));
  const Tensor cast_weight = autocast(weight);
  const Tensor columns = cast_weight.t();
  const Tensor offsets = autocast(bias);
  if (suits_cpu_matmul(rows, columns, offsets, rows.scalar_type())) {
    return from_rows(new_cpu_product(rows, columns, offsets, rows.scalar_type()), x);
  }
  // Given a strided `x`, `at::linear` would add the bias afterwards, and so round twice.
  return from_rows(at::linear(rows, for_aten(cast_weight, rows), offsets), x);
}

Tensor float32_forward_matmul(const Tensor& x, const Tensor& weight) {
  return from_rows(product(as_rows(x), weight.t(), Sums::Float32), x);
}

void forward_matmul_out(const Tensor& out, const Tensor& x, const Tensor& weight,
                        const Tensor& bias) {
  product_out(out, x, weight.t(), bias, /*accumulate=*/false);
}

Tensor input_grad_matmul(const Tensor& output_grad, const Tensor& weight, Sums sums) {
  return product(output_grad, weight.conj(), sums);
}

void input_grad_matmul_out(const Tensor& out, const Tensor& output_grad, const Tensor& weight) {
  product_out(out, output_grad, weight.conj(), {}, /*accumulate=*/false);
}

Tensor weight_grad_matmul(const Tensor& output_grad, const Tensor& x, Sums sums) {
  return product(output_grad.t(), x.conj(), sums);
}

void weight_grad_matmul_out(const Tensor& out, const Tensor& output_grad, const Tensor& x,
                            bool accumulate) {
  product_out(out, output_grad.t(), x.conj(), {}, accumulate);
}

void accumulate_weight_grad(const Tensor& weight, const Tensor& output_grad, const Tensor& x,
                            Sums sums) {
  if (has_plain_gradient(weight))
    return weight_grad_matmul_out(weight.grad(), output_grad, x, /*accumulate=*/true);
  accumulate_gradient(weight, weight_grad_matmul(output_grad, x, sums));
}

Tensor add_matmul(const Tensor& sum, const Tensor& a, const Tensor& b) {
  if (is_tracked(sum) || is_tracked(a) || is_tracked(b)) {
    return sum + product(a, b, sum.dtype() == a.dtype() ? Sums::Rounded : Sums::Float32);
  }
  product_out(sum, a, b, {}, /*accumulate=*/true);
  return sum;
}

}  // namespace shardwise::detail
