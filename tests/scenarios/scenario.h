#pragma once

// Whole programs that the job tests start, as `scenarios NAME LAYOUT [ARGUMENTS]`. A scenario
// prints what it sees. If it throws, the error's type and text are printed and the exit code is 1.

#include <thread>

#include <shardwise/shardwise.h>

namespace sw = shardwise;

using Arguments = std::vector<std::string>;
using Scenario = void (*)(const sw::Layout& layout, const Arguments& arguments);

bool register_scenario(const std::string& name, Scenario scenario);

#define SCENARIO(name)                                           \
  void name(const sw::Layout&, const Arguments&);                \
  const bool name##_registered = register_scenario(#name, name); \
  void name([[maybe_unused]] const sw::Layout& layout, [[maybe_unused]] const Arguments& arguments)

/// `how` is "kill", "stop", "exit", "throw" or "sleep". It returns only for "return".
void go_wrong(const std::string& how);

template <typename... Parts>
void say(const Parts&... parts) {
  std::cout << c10::str(parts..., "\n") << std::flush;
}

inline void say_time(const char* what) {
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  say(what, " at ", std::to_string(now.count()));
}

/// Sends this process the signal later, whatever it is doing by then.
inline void signal_soon(int number, int microseconds) {
  std::thread([=] {
    usleep(microseconds);
    say_time("fault");
    kill(getpid(), number);
  }).detach();
}
