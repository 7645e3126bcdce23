find_package(GTest REQUIRED)

# Test code compiles several times faster unoptimised, which takes a precompiled header of its own.
add_compile_options(-O0)
add_library(test_pch OBJECT ${PROJECT_BINARY_DIR}/pch_anchor.cpp)
target_link_libraries(test_pch PRIVATE torch Threads::Threads GTest::gmock)
target_precompile_headers(test_pch PRIVATE <torch/torch.h> <gmock/gmock.h> <filesystem> <random>)

function(add_test_program name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE . ../src ../tools)
  target_compile_definitions(${name} PRIVATE SHARDWISE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_link_libraries(${name} PRIVATE shardwise::shardwise GTest::gmock GTest::gtest)
endfunction()

# Every rank of a real job runs these together.
add_test_program(rank_tests
  layers/linear_test.cpp
  layers/model_state_test.cpp
  parallel/async_test.cpp
  parallel/collectives_test.cpp
  parallel/dtypes_test.cpp
  parallel/manager_test.cpp
  parallel/mismatch_test.cpp
  parallel/primitives_test.cpp
  support/ranks.cpp
  support/tensors.cpp)
target_precompile_headers(rank_tests REUSE_FROM test_pch)

# One process, with tensors.
add_test_program(unit_tests
  launch/device_test.cpp
  launch/rendezvous_test.cpp
  parallel/partition_test.cpp
  support/tensors.cpp
  transport/kernels_test.cpp)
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
  transport/failure_test.cpp
  transport/segment_test.cpp
  transport/shared_memory_test.cpp)
target_link_libraries(job_tests PRIVATE GTest::gtest_main)

add_test_program(scenarios scenarios/failing.cpp scenarios/healthy.cpp scenarios/main.cpp)
target_precompile_headers(scenarios REUSE_FROM test_pch)

add_test(NAME unit COMMAND unit_tests)

# add_job_test(NAME FILTER). Whatever no call names runs as the test `jobs`.
set(named_filters "")
macro(add_job_test name filter)
  add_test(NAME ${name} COMMAND job_tests --gtest_filter=${filter})
  string(APPEND named_filters ":${filter}")
endmacro()
macro(leave_out filter reason)
  message(NOTICE "Shardwise leaves out the tests ${filter}, which need ${reason}.")
  string(APPEND named_filters ":${filter}")
endmacro()

add_job_test(failures "*/Failures.*")
if(SHARDWISE_BUILD_EXAMPLES)
  add_job_test(launchers.torchrun "Demo.*:Torchrun.*")
  add_job_test(launchers.mpirun "Mpirun.*")
else()
  leave_out("Demo.*:Torchrun.*:Mpirun.*" "the examples")
endif()
execute_process(COMMAND unshare --mount --net true RESULT_VARIABLE unprivileged ERROR_QUIET)
if(unprivileged)
  leave_out("SmallSharedMemory.*:TwoHosts.*" "root to make namespaces")
else()
  add_job_test(namespaces "SmallSharedMemory.*:TwoHosts.*")
endif()
add_test(NAME jobs COMMAND job_tests --gtest_filter=-${named_filters})

set(SHARDWISE_TEST_DEVICE cpu CACHE STRING "The device that the rank tests compute on")
set(SHARDWISE_TEST_BACKENDS "shm;gloo" CACHE STRING "The backends that the rank tests run on")
foreach(backend IN LISTS SHARDWISE_TEST_BACKENDS)
  foreach(ranks 1 2 3 4)
    add_test(NAME ranks.${backend}.${ranks}
      COMMAND shardwise_command run -n ${ranks} -- $<TARGET_FILE:rank_tests>)
    set_tests_properties(ranks.${backend}.${ranks} PROPERTIES TIMEOUT 600 PROCESSORS ${ranks}
      ENVIRONMENT "SHARDWISE_TEST_BACKEND=${backend};SHARDWISE_TEST_DEVICE=${SHARDWISE_TEST_DEVICE}")
  endforeach()
endforeach()

# c10d's store looks up the name of each address that it connects to. This keeps those questions
# from leaving the machine.
get_directory_property(all_tests TESTS)
set_property(TEST ${all_tests} APPEND PROPERTY ENVIRONMENT RES_OPTIONS=attempts:0)
