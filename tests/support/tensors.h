#pragma once

#include <shardwise/shardwise.h>

#include "support/errors.h"

namespace sw = shardwise;
using torch::Tensor;

/// The same shape and dtype, and values within `tolerance`.
testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected,
                                  double tolerance = 1e-10);
#define EXPECT_CLOSE(...) EXPECT_TRUE(is_close(__VA_ARGS__))
#define EXPECT_SAME(actual, expected) EXPECT_TRUE(is_close(actual, expected, 0))
