#pragma once

#include <stdexcept>

namespace shardwise {

/// The base of every error that Shardwise throws. A bad argument throws this class itself.
class Error : public std::runtime_error {
 public:
  /// From a message.
  using std::runtime_error::runtime_error;
};

/// A layout, a launcher's variables or a layer's options are wrong.
class ConfigError : public Error {
 public:
  /// From a message.
  using Error::Error;
};

/// The ranks made different calls. It is thrown on all of them, and the group stays usable.
class MismatchError : public Error {
 public:
  /// From a message.
  using Error::Error;
};

/// A rank died, left or timed out, or the manager was aborted. Its groups can no longer be used.
class PeerError : public Error {
 public:
  /// From a message.
  using Error::Error;
};

/// A checkpoint cannot be written or read.
class CheckpointError : public Error {
 public:
  /// From a message.
  using Error::Error;
};

}  // namespace shardwise
