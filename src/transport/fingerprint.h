#pragma once

#include <cstdint>
#include <exception>

namespace shardwise::detail {

/// A hash of everything that the ranks must agree on in a call: its operation, dtype, shape and so
/// on. Transports compare it between the ranks before they write any output.
using Fingerprint = uint64_t;
/// The fingerprint of a call that is not compared.
constexpr Fingerprint kUnchecked = 0;

/// The ranks' fingerprints differ. Every rank throws it from the same call, before any output is
/// written, so the group stays usable. The communicator turns it into a `MismatchError`.
struct CallMismatch : std::exception {};

}  // namespace shardwise::detail
