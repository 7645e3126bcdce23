#pragma once

#include <stdexcept>
#include <string>
#include <vector>

// The exceptions that transports throw. The communicator, which knows the call and the group,
// converts them to the public error types.
namespace shardwise::detail {

/// A wait can never complete, for the reason in the message. The ranks are no longer in step, so
/// the group cannot be used again.
struct PeerFailure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A wait ran out of time.
struct Timeout : PeerFailure {
  Timeout(const std::string& text, std::vector<int> absent)
      : PeerFailure(text), absent(std::move(absent)) {}

  std::vector<int> absent;  // world ranks, as far as they are known
};

}  // namespace shardwise::detail
