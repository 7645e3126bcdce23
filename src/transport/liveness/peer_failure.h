#pragma once

#include <stdexcept>
#include <string>
#include <vector>

// What transports tell the layer above, which knows the call and turns these into users' errors.
namespace shardwise::detail {

/// A wait cannot end. The text says why; the ranks are out of step for good.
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
