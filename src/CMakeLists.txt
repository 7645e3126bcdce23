target_sources(shardwise_core PRIVATE
  config/grid.cpp
  config/layout.cpp
  config/plan_reader.cpp
  config/typing_mistakes.cpp
  config/validation.cpp
  config/yaml_entry.cpp
  config/yaml_limits.cpp
  kernels/attention.cpp
  kernels/flash_attention.cpp
  kernels/kernel_choice.cpp
  kernels/processor.cpp
  kernels/scratch.cpp
  launch/environment.cpp
  memory/page_pool.cpp
  safetensors/checksum.cpp
  safetensors/header.cpp
  safetensors/json.cpp
  safetensors/manifest.cpp
  safetensors/output_file.cpp
  safetensors/reader.cpp
  safetensors/save_folder.cpp
  schedule/balance.cpp
  schedule/schedule.cpp
  schedule/simulator.cpp
  transport/liveness/blocking_worker.cpp
  transport/liveness/call_log.cpp
  transport/liveness/deadline.cpp
  transport/liveness/failure_detector.cpp
  transport/liveness/fork_safety.cpp
  transport/liveness/host_registry.cpp
  transport/liveness/interrupt.cpp
  transport/liveness/segment.cpp
  transport/network.cpp
  transport/shm/algorithms.cpp
  transport/shm/region.cpp
  transport/shm/send_buffer_writer.cpp
  transport/shm/shm_buffers.cpp)

target_sources(shardwise PRIVATE
  launch/chosen_kernels.cpp
  launch/device.cpp
  launch/libtorch_version.cpp
  launch/rendezvous.cpp
  launch/store.cpp
  launch/store_server.cpp
  memory/memory_pool.cpp
  transport/c10d/c10d_transport.cpp
  transport/c10d/gloo_backend.cpp
  transport/c10d/gloo_connection.cpp
  transport/call_report.cpp
  transport/hosts/host_transport.cpp
  transport/hosts/two_level_transport.cpp
  transport/local_transports.cpp
  transport/shm/shm_transport.cpp
  transport/store_barrier.cpp
  util/threads.cpp)

include(${PROJECT_SOURCE_DIR}/cmake/reduce_kernels.cmake)
add_reduce_kernels(shardwise_core)

if(TARGET hwy::hwy)
  add_kernel(shardwise_core vector_kernels.cpp)
  target_include_directories(shardwise_core SYSTEM PRIVATE
    $<TARGET_PROPERTY:hwy::hwy,INTERFACE_INCLUDE_DIRECTORIES>)
else()
  target_sources(shardwise_core PRIVATE kernels/vector_kernels_absent.cpp)
endif()

if(with_nccl)
  target_sources(shardwise PRIVATE transport/c10d/nccl_connection.cpp)
  target_include_directories(shardwise SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  # GCC would put a copy of the destructor of ProcessGroupNCCL::Options into this library, and
  # LibTorch would call it. With a newer nccl.h than LibTorch's, it has other offsets, and crashes.
  target_compile_options(shardwise PRIVATE
    $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-devirtualize-speculatively>)
else()
  target_sources(shardwise PRIVATE transport/c10d/nccl_absent.cpp)
endif()

# Only Gloo headers that came with this LibTorch match the Gloo inside it.
find_file(SHARDWISE_GLOO_HEADER gloo/algorithm.h PATHS ${TORCH_INSTALL_PREFIX}/include
  NO_DEFAULT_PATH)
if(NOT SHARDWISE_GLOO_HEADER)
  set_source_files_properties(transport/c10d/gloo_backend.cpp TARGET_DIRECTORY shardwise PROPERTIES
    INCLUDE_DIRECTORIES ${CMAKE_CURRENT_SOURCE_DIR}/transport/c10d/gloo_stand_in
    SKIP_UNITY_BUILD_INCLUSION ON)
endif()
