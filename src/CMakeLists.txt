# Files that need no tensors include no LibTorch, and compile in a second or two.
add_library(shardwise_core OBJECT
  config/grid.cpp
  config/layout.cpp
  config/plan_reader.cpp
  config/validation.cpp
  config/yaml_entry.cpp
  config/yaml_limits.cpp
  launch/environment.cpp
  layers/skip_init.cpp
  parallel/call_queue.cpp
  parallel/page_pool.cpp
  safetensors/header.cpp
  safetensors/manifest.cpp
  safetensors/output_file.cpp
  safetensors/reader.cpp
  safetensors/save_folder.cpp
  transport/board.cpp
  transport/call_log.cpp
  transport/courier.cpp
  transport/health.cpp
  transport/network.cpp
  transport/shm/algorithms.cpp
  transport/shm/kernels.cpp
  transport/shm/mailboxes.cpp
  transport/shm/outbox_writer.cpp
  transport/shm/region.cpp
  transport/shm/segment.cpp)
target_include_directories(shardwise_core PRIVATE . ../include)
target_link_libraries(shardwise_core PRIVATE ${yaml_target} nlohmann_json::nlohmann_json)
set_target_properties(shardwise_core PROPERTIES UNITY_BUILD OFF)  # each kernel file has its own flags

# No fused multiply-add, so that every instruction set gives the same bits.
set(kernel_flags -O3 -ffp-contract=off)
set_source_files_properties(transport/shm/kernels.cpp PROPERTIES COMPILE_OPTIONS "${kernel_flags}")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(shardwise_core PRIVATE
    transport/shm/kernels_avx2.cpp transport/shm/kernels_avx512.cpp)
  set_source_files_properties(transport/shm/kernels_avx2.cpp PROPERTIES
    COMPILE_OPTIONS "${kernel_flags};-mavx2;-mf16c")
  set_source_files_properties(transport/shm/kernels_avx512.cpp PROPERTIES
    COMPILE_OPTIONS "${kernel_flags};-mavx512f;-mavx512bw;-mf16c;-mprefer-vector-width=512")
endif()

add_library(shardwise SHARED
  $<TARGET_OBJECTS:shardwise_core>
  launch/device.cpp
  launch/rendezvous.cpp
  launch/store.cpp
  launch/store_server.cpp
  layers/archive.cpp
  layers/check_replicas.cpp
  layers/column_product.cpp
  layers/dropout.cpp
  layers/embedding.cpp
  layers/gradient_sum.cpp
  layers/labels.cpp
  layers/linear.cpp
  layers/linear_form.cpp
  layers/linear_loss.cpp
  layers/local_product.cpp
  layers/model_state.cpp
  layers/model_tensors.cpp
  layers/parallelize.cpp
  layers/placement.cpp
  layers/shared_weights.cpp
  layers/split.cpp
  layers/summary.cpp
  layers/sync_batch_norm.cpp
  layers/unfilled.cpp
  parallel/arguments.cpp
  parallel/call.cpp
  parallel/channel.cpp
  parallel/collectives.cpp
  parallel/connector.cpp
  parallel/group.cpp
  parallel/losses.cpp
  parallel/memory_pool.cpp
  parallel/operations.cpp
  parallel/partition.cpp
  parallel/primitives.cpp
  parallel/process_group_manager.cpp
  parallel/random_state.cpp
  parallel/reducible.cpp
  parallel/row_losses.cpp
  parallel/sparse_sum.cpp
  parallel/task.cpp
  parallel/value_collectives.cpp
  parallel/vocabulary.cpp
  training/adamw.cpp
  training/buckets.cpp
  training/checkpoint/all_ranks.cpp
  training/checkpoint/checkpoint.cpp
  training/checkpoint/loader.cpp
  training/checkpoint/name_rules.cpp
  training/checkpoint/optimizer_kinds.cpp
  training/checkpoint/optimizer_state.cpp
  training/checkpoint/piece_gather.cpp
  training/checkpoint/replica_drift.cpp
  training/checkpoint/save_plan.cpp
  training/checkpoint/saved_generators.cpp
  training/checkpoint/saved_values.cpp
  training/checkpoint/slice_reader.cpp
  training/checkpoint/writer.cpp
  training/clip_grad_norm.cpp
  training/diagnosis.cpp
  training/distributed_data_parallel.cpp
  training/end_of_backward.cpp
  training/recompute.cpp
  training/sampler.cpp
  training/sync_gradients.cpp
  training/verify.cpp
  transport/c10d/c10d_transport.cpp
  transport/c10d/gloo_backend.cpp
  transport/c10d/gloo_link.cpp
  transport/call_report.cpp
  transport/local_transports.cpp
  transport/roll_call.cpp
  transport/shm/shm_transport.cpp)
add_library(shardwise::shardwise ALIAS shardwise)
set_target_properties(shardwise PROPERTIES VERSION ${PROJECT_VERSION} DEFINE_SYMBOL "")
target_compile_features(shardwise PUBLIC cxx_std_20)
target_include_directories(shardwise
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE .)
# The C++ library comes first, for programs too: the libtorch.so in PyTorch's wheels exports its own
# copies of some std::filesystem functions, and its remove_all crashes.
target_link_libraries(shardwise PUBLIC -l:libstdc++.so.6 torch Threads::Threads PRIVATE ${yaml_target})
shardwise_use_pch(shardwise)

if(TARGET torch_cuda)
  add_library(shardwise_cuda OBJECT parallel/random_mask.cu)
  # CMake before 3.25.2 knows only C++17 for CUDA, which is enough up to LibTorch 2.11 at least.
  set_target_properties(shardwise_cuda shardwise PROPERTIES
    CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED OFF POSITION_INDEPENDENT_CODE ON)
  target_include_directories(shardwise_cuda PRIVATE .)
  target_link_libraries(shardwise_cuda PRIVATE torch)
  target_sources(shardwise PRIVATE $<TARGET_OBJECTS:shardwise_cuda>)
else()
  target_sources(shardwise PRIVATE parallel/random_mask_absent.cpp)
endif()
if(with_nccl)
  target_sources(shardwise PRIVATE transport/c10d/nccl_link.cpp)
  target_include_directories(shardwise SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
else()
  target_sources(shardwise PRIVATE transport/c10d/nccl_absent.cpp)
endif()

# Only Gloo headers that came with this LibTorch match the Gloo inside it.
find_file(SHARDWISE_GLOO_HEADER gloo/algorithm.h PATHS ${TORCH_INSTALL_PREFIX}/include
  NO_DEFAULT_PATH)
if(NOT SHARDWISE_GLOO_HEADER)
  set_source_files_properties(transport/c10d/gloo_backend.cpp PROPERTIES
    INCLUDE_DIRECTORIES ${CMAKE_CURRENT_SOURCE_DIR}/transport/c10d/gloo_stand_in
    SKIP_UNITY_BUILD_INCLUSION ON)
endif()
