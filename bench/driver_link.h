#pragma once

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>

#include "process_memory.h"

/// One piece of work, ready to be timed.
struct Work {
  std::function<void()> call;
  /// Numbers that every contender must agree on.
  std::vector<double> check;
};

/// Serves the orders of bench/compare on the socket at `path` until that closes. `settle` returns
/// once all ranks have come and the device is idle. compare/job.py describes the messages.
inline void serve_driver(const std::string& path, int rank,
                         const std::function<Work(const nlohmann::json&)>& prepare,
                         const std::function<void()>& settle,
                         const std::function<int64_t()>& peak_bytes) {
  sockaddr_un address{AF_UNIX, {}};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  const int descriptor = socket(AF_UNIX, SOCK_STREAM, 0);
  if (connect(descriptor, reinterpret_cast<sockaddr*>(&address), sizeof(address)) != 0) {
    throw std::runtime_error("cannot reach the driver; start this with ./run bench");
  }
  const auto answer = [&](const nlohmann::json& message) {
    dprintf(descriptor, "%s\n", message.dump().c_str());
  };
  answer({{"rank", rank}, {"idle", peak_bytes()}});

  Work work;
  std::array<char, 4096> line{};
  for (FILE* orders = fdopen(descriptor, "r");
       std::fgets(line.data(), line.size(), orders) != nullptr;) {
    const auto order = nlohmann::json::parse(line.data());
    if (!order.contains("calls")) {
      work = {};
      work = prepare(order);
      reset_peak_memory();
      answer({{"check", work.check}});
      continue;
    }
    settle();
    const auto start = std::chrono::steady_clock::now();
    for (int64_t left = order["calls"]; left > 0; --left) work.call();
    settle();
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    answer({{"seconds", spent.count()}, {"peak", peak_bytes()}});
  }
}
