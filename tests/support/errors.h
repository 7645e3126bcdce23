#pragma once

#include <gmock/gmock.h>

#include <string>

/// Matches text that contains every one of `parts`.
template <typename... Parts>
auto Mentions(const Parts&... parts) {
  return testing::AllOf(testing::HasSubstr(parts)...);
}

/// The message of the `Expected` that `action` throws. Any other outcome fails the test.
template <typename Expected, typename Action>
std::string error_of(Action action) {
  try {
    action();
  } catch (const Expected& error) {
    return error.what();
  }
  ADD_FAILURE() << "nothing was thrown";
  return {};
}
