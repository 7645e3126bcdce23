#pragma once

namespace shardwise {

/// While one lives, the linear and embedding layers that this thread builds draw no values and
/// leave their memory untouched, so a model too large for one rank can be built, split and then
/// loaded. Using a layer that was never filled is an error.
///
///     auto model = [] { sw::SkipInit skip; return Model(); }();
class SkipInit {
 public:
  /// Starts skipping on this thread. Guards may nest.
  SkipInit();
  SkipInit(const SkipInit&) = delete;
  SkipInit& operator=(const SkipInit&) = delete;
  /// Once the last guard has ended, new layers draw their values again.
  ~SkipInit();

  /// Whether one lives on this thread, so that a module of your own can skip its drawing too.
  static bool is_active();
};

}  // namespace shardwise
