#pragma once

#include <functional>
#include <vector>

/// One benchmark case, ready to be timed.
struct Workload {
  std::function<void()> call;
  /// Checksums of the result, which must agree between all implementations.
  std::vector<double> check;
};
