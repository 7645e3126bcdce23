#pragma once

// The worker's side of the socket protocol that bench/compare/job.py describes.

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>

#include "process_memory.h"
#include "workload.h"

/// Answers the requests of bench/compare on the Unix socket at `path` until it closes.
/// `synchronize` must return only when all ranks have called it and the device is idle.
inline void serve_driver(const std::string& path, int rank,
                         const std::function<Workload(const nlohmann::json&)>& prepare,
                         const std::function<void()>& synchronize,
                         const std::function<int64_t()>& peak_bytes) {
  sockaddr_un address{AF_UNIX, {}};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  const int descriptor = socket(AF_UNIX, SOCK_STREAM, 0);
  if (connect(descriptor, reinterpret_cast<sockaddr*>(&address), sizeof(address)) != 0) {
    throw std::runtime_error("cannot reach the driver; start this with ./run bench");
  }
  const auto reply = [&](const nlohmann::json& message) {
    dprintf(descriptor, "%s\n", message.dump().c_str());
  };
  reply({{"rank", rank}, {"idle", peak_bytes()}});

  Workload workload;
  std::vector<char> line(1 << 16);
  for (FILE* requests = fdopen(descriptor, "r");
       std::fgets(line.data(), static_cast<int>(line.size()), requests) != nullptr;) {
    const auto request = nlohmann::json::parse(line.data());
    if (!request.contains("calls")) {
      workload = {};
      workload = prepare(request);
      reset_peak_memory();
      reply({{"check", workload.check}});
      continue;
    }
    synchronize();
    const auto start = std::chrono::steady_clock::now();
    for (int64_t left = request["calls"]; left > 0; --left) workload.call();
    synchronize();
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    reply({{"seconds", spent.count()}, {"peak", peak_bytes()}});
  }
}
