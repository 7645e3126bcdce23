#pragma once

namespace shardwise {

/// While one lives, all of the process's large CPU tensors come from memory that is kept and used
/// again, in huge pages where the kernel has them. Otherwise each step's fresh tensors cost page
/// faults. Tensors may outlive it.
///
/// It replaces LibTorch's CPU allocator, so make it before other threads use LibTorch.
///
///     int main() {
///       const sw::MemoryPool pool;
class MemoryPool {
 public:
  /// Installs the pool as the CPU allocator. While another lives, it changes nothing.
  MemoryPool();
  MemoryPool(const MemoryPool&) = delete;
  MemoryPool& operator=(const MemoryPool&) = delete;
  /// The last one to go returns the unused memory to the system.
  ~MemoryPool();
};

}  // namespace shardwise
