# A simulated GPU and NCCL, for a LibTorch without CUDA. It is never installed.
#
# A program uses it when it is started with LD_PRELOAD=libsimulated_gpu.so. The library holds the
# real NCCL code, compiled against stand_in/, and its functions then take the place of those in
# nccl_absent.cpp and dropout_mask_absent.cpp.
set(nccl_connection ${PROJECT_SOURCE_DIR}/src/transport/c10d/nccl_connection.cpp)
add_library(simulated_gpu SHARED
  controls.cpp
  device/cuda_rules.cpp
  device/generator.cpp
  device/host_views.cpp
  device/memory.cpp
  device/operators.cpp
  device/runtime.cpp
  device/streams.cpp
  dropout_mask.cpp
  nccl/communicator.cpp
  nccl/process_group_nccl.cpp
  nccl/sockets.cpp
  ${nccl_connection})
set_target_properties(simulated_gpu PROPERTIES DEFINE_SYMBOL "")
target_include_directories(simulated_gpu PRIVATE .. stand_in ${private_includes})
target_link_libraries(simulated_gpu PRIVATE shardwise::shardwise)
shardwise_use_pch(simulated_gpu library_pch)
