find_package(GTest REQUIRED)

# Test code compiles several times faster unoptimised, which takes a precompiled header of its own.
add_compile_options(-O0)
add_library(test_pch OBJECT ${PROJECT_BINARY_DIR}/pch_anchor.cpp)
target_link_libraries(test_pch PRIVATE torch Threads::Threads GTest::gmock)
target_precompile_headers(test_pch PRIVATE <torch/torch.h> <gmock/gmock.h> <filesystem> <random>)

function(add_test_program name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE . ${private_includes} ../tools)
  target_compile_definitions(${name} PRIVATE SHARDWISE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_link_libraries(${name} PRIVATE shardwise::shardwise GTest::gmock GTest::gtest)
endfunction()

# Every rank of a real job runs these together.
add_test_program(rank_tests
  layers/dropout_test.cpp
  layers/embedding_test.cpp
  layers/linear/linear_loss_test.cpp
  layers/linear/linear_test.cpp
  layers/model/model_state_test.cpp
  layers/model/parallelize_test.cpp
  layers/model/shared_weights_test.cpp
  layers/sync_batch_norm_test.cpp
  parallel/collectives/async_test.cpp
  parallel/groups/call_scope_test.cpp
  parallel/collectives/collectives_test.cpp
  parallel/groups/counters_test.cpp
  parallel/collectives/dtypes_test.cpp
  parallel/losses/losses_test.cpp
  parallel/groups/manager_test.cpp
  parallel/groups/mismatch_test.cpp
  parallel/collectives/primitives_test.cpp
  parallel/losses/vocabulary_test.cpp
  support/process.cpp
  support/ranks.cpp
  support/tensors.cpp
  training/optim/adamw_test.cpp
  training/checkpoint/checkpoint_test.cpp
  training/optim/clip_test.cpp
  training/data_parallel/gradients_test.cpp
  training/layouts_test.cpp
  training/recompute_test.cpp
  training/checkpoint/resume_test.cpp
  training/checkpoint/safetensors_test.cpp
  training/data_parallel/sampler_test.cpp
  training/checkpoint/save_safetensors_test.cpp
  training/verify/verify_test.cpp)
if(with_nccl)
  target_sources(rank_tests PRIVATE parallel/collectives/cuda_test.cpp)
endif()
target_precompile_headers(rank_tests REUSE_FROM test_pch)

# One process, with tensors.
add_test_program(unit_tests
  launch/device_test.cpp
  launch/rendezvous_test.cpp
  memory/memory_pool_test.cpp
  parallel/collectives/partition_test.cpp
  support/tensors.cpp
  kernels/reduce_test.cpp)
target_link_libraries(unit_tests PRIVATE GTest::gtest_main)
target_precompile_headers(unit_tests REUSE_FROM test_pch)

# One process, without tensors. Most of these start whole jobs and watch them from outside.
add_test_program(job_tests
  ../tools/cores.cpp
  config/grid_test.cpp
  config/layout_test.cpp
  launch/environment_test.cpp
  launch/launchers_test.cpp
  launch/namespaces_test.cpp
  launch/real_launchers_test.cpp
  support/process.cpp
  tools/command_test.cpp
  tools/cores_test.cpp
  training/checkpoint/interrupted_save_test.cpp
  examples/programs_test.cpp
  transport/liveness/failure_test.cpp
  transport/shm/send_buffer_writer_test.cpp
  transport/liveness/segment_test.cpp
  transport/shm/shared_memory_test.cpp
  transport/stress_test.cpp)
target_link_libraries(job_tests PRIVATE GTest::gtest_main)

add_test_program(scenarios scenarios/checkpoints.cpp scenarios/failing.cpp scenarios/healthy.cpp
  scenarios/main.cpp scenarios/stress.cpp scenarios/training.cpp)
target_precompile_headers(scenarios REUSE_FROM test_pch)

# The manual's C++ examples must compile.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
file(GLOB_RECURSE pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/docs/*.md)
list(APPEND pages ${PROJECT_SOURCE_DIR}/README.md)
add_custom_command(OUTPUT manual_examples.cxx DEPENDS manual/extract_examples.py ${pages} VERBATIM
  COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/manual/extract_examples.py
    manual_examples.cxx ${pages})
add_library(manual_examples OBJECT manual_examples.cxx)
target_include_directories(manual_examples PRIVATE .)
target_compile_options(manual_examples PRIVATE -Wno-unused -Wno-unused-result -Wno-return-type)
target_link_libraries(manual_examples PRIVATE shardwise::shardwise GTest::gmock)
target_precompile_headers(manual_examples REUSE_FROM test_pch)

if(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
  include(sanitized.cmake)
endif()
include(suites.cmake)
