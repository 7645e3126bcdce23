#pragma once

#include <fstream>
#include <stdexcept>
#include <string>

/// A figure from /proc/self/status, such as "VmRSS", in bytes.
inline int64_t status_bytes(const std::string& key) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(key + ":")) return std::stoll(line.substr(key.size() + 1)) * 1024;
  }
  throw std::runtime_error("the kernel reports no " + key);
}

/// Resets the peak resident size ("VmHWM") to the current resident size.
inline void reset_peak_memory() {
  if (!(std::ofstream("/proc/self/clear_refs") << "5" << std::flush)) {
    throw std::runtime_error("the kernel cannot reset the peak of resident memory");
  }
}
