#pragma once

namespace shardwise {

/// While a pool exists, the memory of the process's large CPU tensors is cached and reused, in huge
/// pages where the kernel has them. Without it, each step's new tensors cause page faults. Tensors
/// may outlive the pool.
///
/// It replaces LibTorch's CPU allocator, so make it before other threads use LibTorch.
///
///     int main() {
///       const sw::MemoryPool pool;
class MemoryPool {
 public:
  /// Installs the pool as the CPU allocator. It changes nothing if a pool already exists.
  MemoryPool();
  MemoryPool(const MemoryPool&) = delete;
  MemoryPool& operator=(const MemoryPool&) = delete;
  /// Destroying the last pool returns the unused memory to the system.
  ~MemoryPool();
};

}  // namespace shardwise
