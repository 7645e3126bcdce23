#include "support/tensors.h"

testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected, double tolerance) {
  if (!actual.defined() || !expected.defined()) {
    return testing::AssertionFailure() << "a tensor is undefined";
  }
  if (actual.sizes() != expected.sizes() || actual.dtype() != expected.dtype()) {
    return testing::AssertionFailure()
           << c10::str("got ", actual.dtype(), actual.sizes(), ", expected ", expected.dtype(),
                       expected.sizes());
  }
  const auto wide = actual.is_complex() ? torch::kComplexDouble : torch::kDouble;
  const Tensor ours = actual.detach().cpu().to(wide);
  const Tensor theirs = expected.detach().cpu().to(wide);
  // Doubles cannot tell large integers apart.
  if (actual.dtype() == torch::kLong ? actual.cpu().equal(expected.cpu())
                                     : ours.allclose(theirs, 0, tolerance, /*equal_nan=*/true)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "values differ by up to " << (ours - theirs).abs().max().item<double>();
}
