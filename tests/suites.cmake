# The kinds of test, and how they become programs and ctest suites.
#
# A suite's name starts with its folder, as in `layers.ranks.shm.2` or `transport/shm.plain`, and the
# folder is one of its labels. The target `check_layers` builds what the suites of layers/ need, and
# `check_transport_shm` does the same for transport/shm.
#
# A suite that is marked SLOW runs only under `ctest -C slow`, which `./run stress` uses.

find_package(GTest REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)

set(SHARDWISE_TEST_DEVICE cpu CACHE STRING "Where the tests compute: cpu or cuda")
if(SHARDWISE_TEST_DEVICE STREQUAL "cpu")
  set(backends shm gloo)
else()
  set(backends gloo nccl)
endif()
execute_process(COMMAND unshare --mount --net true RESULT_VARIABLE unprivileged ERROR_QUIET)

# It comes before the next flag, since it runs every operator and must be optimised.
if(NOT TARGET torch_cuda)
  add_subdirectory(simulated_gpu)
endif()

# Test code compiles several times faster unoptimised, which takes precompiled headers of its own.
add_compile_options(-O0)
shardwise_add_pch(plain_test_pch <gmock/gmock.h> <filesystem> <fstream> <random> <thread>)
target_link_libraries(plain_test_pch PRIVATE Threads::Threads GTest::gmock)
shardwise_add_pch(test_pch <torch/torch.h> <gmock/gmock.h> <filesystem> <random>)
target_link_libraries(test_pch PRIVATE torch Threads::Threads GTest::gmock)

add_library(test_settings INTERFACE)
target_include_directories(test_settings INTERFACE
  . ${private_includes} ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/tools)
target_compile_definitions(test_settings INTERFACE SHARDWISE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(test_settings INTERFACE Threads::Threads GTest::gmock GTest::gtest)

function(use_no_tensors target)
  target_link_libraries(${target} PRIVATE test_settings)
  shardwise_use_pch(${target} plain_test_pch)
endfunction()

function(use_tensors target)
  target_link_libraries(${target} PRIVATE shardwise::shardwise test_settings)
  shardwise_use_pch(${target} test_pch)
endfunction()

add_library(support_process OBJECT support/process.cpp)
use_no_tensors(support_process)
add_library(support_tensors OBJECT support/tensors.cpp)
use_tensors(support_tensors)
add_library(support_ranks OBJECT support/ranks.cpp)
use_tensors(support_ranks)
add_library(support_gpu OBJECT support/simulation.cpp
  support/gpu_$<IF:$<TARGET_EXISTS:simulated_gpu>,simulated,cuda>.cpp)
use_tensors(support_gpu)

add_executable(scenarios scenarios/checkpoints.cpp scenarios/failing.cpp scenarios/healthy.cpp
  scenarios/in_flight.cpp scenarios/main.cpp scenarios/processes.cpp scenarios/stages.cpp
  scenarios/stress.cpp
  scenarios/training.cpp)
use_tensors(scenarios)
target_link_libraries(scenarios PRIVATE support_gpu)
if(TARGET simulated_gpu)
  add_dependencies(scenarios simulated_gpu)
endif()

# add_to_check(FOLDER TARGET...): checking FOLDER, or a folder above it, builds these targets.
function(add_to_check folder)
  while(folder)
    string(MAKE_C_IDENTIFIER check_${folder} check)
    if(NOT TARGET ${check})
      add_custom_target(${check})
      set_property(DIRECTORY APPEND PROPERTY folders ${folder})
    endif()
    if(ARGN)
      add_dependencies(${check} ${ARGN})
    endif()
    cmake_path(GET folder PARENT_PATH folder)
  endwhile()
endfunction()

# add_ctest(NAME ARGUMENTS OF add_test). It reads its caller's `suite_SLOW`.
function(add_ctest name)
  if(suite_SLOW)
    add_test(NAME ${name} CONFIGURATIONS slow ${ARGN})
    set_property(DIRECTORY APPEND PROPERTY slow_suites ${name})
  else()
    add_test(NAME ${name} ${ARGN})
  endif()
endfunction()

# add_tensor_tests(FOLDER SOURCE...): tests that run in one process, and use LibTorch.
function(add_tensor_tests folder)
  string(MAKE_C_IDENTIFIER ${folder}_tensor_tests program)
  list(TRANSFORM ARGN PREPEND ${folder}/)
  add_executable(${program} ${ARGN})
  use_tensors(${program})
  target_link_libraries(${program} PRIVATE support_tensors GTest::gtest_main)
  add_test(NAME ${folder}.tensors COMMAND ${program})
  add_to_check(${folder} ${program})
endfunction()

# add_suite_with_kernels(SET): the tensor tests of layers/linear again, with that set forced.
function(add_suite_with_kernels kernels)
  add_test(NAME layers/linear.tensors.${kernels} COMMAND layers_linear_tensor_tests)
  set_tests_properties(layers/linear.tensors.${kernels} PROPERTIES
    ENVIRONMENT SHARDWISE_KERNELS=${kernels})
endfunction()

# add_plain_tests(FOLDER SOURCE... [SHARDS N] [LABEL L]): tests that do not link LibTorch, so they
# compile and start quickly. They test code that needs no tensors, or start whole jobs and watch them
# from outside.
#
# Tests that mostly wait are divided into shards, which ctest runs side by side. A label says what
# the machine must have, or is `stress` for a suite that also has a long form.
function(add_plain_tests folder)
  cmake_parse_arguments(suite "" "SHARDS;LABEL" "" ${ARGN})
  string(MAKE_C_IDENTIFIER ${folder}_plain_tests program)
  list(TRANSFORM suite_UNPARSED_ARGUMENTS PREPEND ${folder}/ OUTPUT_VARIABLE sources)
  add_executable(${program} ${sources})
  use_no_tensors(${program})
  target_link_libraries(${program} PRIVATE shardwise_core support_process GTest::gtest_main)
  # This suite runs whatever `add_suite` has not taken, so no test can be left out by mistake.
  add_shards(${folder}.plain ${program} "-$<TARGET_PROPERTY:${program},other_suites>")
  add_to_check(${folder} ${program})
  if(NOT folder MATCHES "^(util|kernels|config|schedule|safetensors|parallel)")  # these start no job
    add_to_check(${folder} shardwise_command scenarios)
  endif()
endfunction()

# add_suite(FOLDER NAME FILTER [SHARDS N] [LABEL L]): runs the plain tests of FOLDER that match
# FILTER as a suite of their own.
function(add_suite folder name filter)
  cmake_parse_arguments(suite "" "SHARDS;LABEL" "" ${ARGN})
  string(MAKE_C_IDENTIFIER ${folder}_plain_tests program)
  set_property(TARGET ${program} APPEND_STRING PROPERTY other_suites ":${filter}")
  if(suite_LABEL STREQUAL "root" AND unprivileged)
    message(NOTICE "Shardwise leaves out the tests ${filter}, which need root to make namespaces.")
  else()
    add_shards(${folder}.${name} ${program} ${filter})
  endif()
endfunction()

# It reads its caller's `suite_SHARDS` and `suite_LABEL`.
function(add_shards name program filter)
  if(NOT suite_SHARDS)
    set(suite_SHARDS 1)
  endif()
  foreach(shard RANGE 1 ${suite_SHARDS})
    set(test ${name})
    if(suite_SHARDS GREATER 1)
      string(APPEND test .${shard})
    endif()
    math(EXPR index "${shard} - 1")
    add_test(NAME ${test} COMMAND ${program} --gtest_filter=${filter})
    set_tests_properties(${test} PROPERTIES LABELS "${suite_LABEL}"
      ENVIRONMENT "GTEST_TOTAL_SHARDS=${suite_SHARDS};GTEST_SHARD_INDEX=${index}"
      FAIL_REGULAR_EXPRESSION "Running 0 tests")
  endforeach()
endfunction()

# add_python_test(FOLDER SCRIPT [LABEL L] [SLOW]): a unittest script. It has the built programs on
# its PATH, and can import from scripts/ and from the built Python package.
function(add_python_test folder script)
  cmake_parse_arguments(suite SLOW "LABEL" "" ${ARGN})
  cmake_path(GET script STEM name)
  add_ctest(${folder}.${name} COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/${script})
  set_tests_properties(${folder}.${name} PROPERTIES LABELS "${suite_LABEL}"
    ENVIRONMENT "HF_HUB_OFFLINE=1;PYTHONPATH=${PROJECT_SOURCE_DIR}/scripts:${PROJECT_SOURCE_DIR}/bench:${python_site}"
    ENVIRONMENT_MODIFICATION PATH=path_list_prepend:${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  add_to_check(${folder})
endfunction()

# add_rank_tests(FOLDER SOURCE...): tests that every rank of a real job runs together.
#
# Starting a rank costs a third of a second, so a top-level folder has one program for its own rank
# tests and those of its subfolders. A subfolder also gets a program with only its own tests, which
# is built by its `check_` target, and run only under `ctest -C subfolder`.
function(add_rank_tests folder)
  string(MAKE_C_IDENTIFIER ${folder}_ranks objects)
  list(TRANSFORM ARGN PREPEND ${folder}/)
  add_library(${objects} OBJECT ${ARGN})
  use_tensors(${objects})
  string(REGEX REPLACE "/.*" "" top ${folder})
  if(NOT TARGET ${top}_rank_tests)
    add_rank_program(${top})
    add_to_check(${top} ${top}_rank_tests shardwise_command)
  endif()
  target_link_libraries(${top}_rank_tests PRIVATE ${objects})
  if(NOT folder STREQUAL top)
    string(MAKE_C_IDENTIFIER ${folder} id)
    add_rank_program(${folder} CONFIGURATIONS subfolder)
    set_target_properties(${id}_rank_tests PROPERTIES EXCLUDE_FROM_ALL ON)
    target_link_libraries(${id}_rank_tests PRIVATE ${objects})
    add_to_check(${folder} shardwise_command)
    add_dependencies(check_${id} ${id}_rank_tests)
  endif()
endfunction()

# The program of a folder's rank tests, and a suite for each backend and number of ranks.
function(add_rank_program folder)
  string(MAKE_C_IDENTIFIER ${folder}_rank_tests program)
  add_executable(${program} $<TARGET_OBJECTS:support_ranks>)
  target_link_libraries(${program} PRIVATE
    shardwise::shardwise test_settings support_gpu support_process support_tensors)
  # These jobs are slow for the three large folders. The quick suites still run each of them in
  # parallel/, and train every layout of 6 ranks on Gloo.
  set(slow_jobs)
  if(folder MATCHES "^(layers|training|models)$")
    set(slow_jobs ranks.gloo.3 ranks.gloo.4 simulated.nccl.3 simulated.gloo.2)
  endif()
  foreach(backend IN LISTS backends)
    foreach(ranks 1 2 3 4)
      add_job(ranks.${backend}.${ranks} ${ARGN})
    endforeach()
    if(folder STREQUAL "layers" AND backend STREQUAL "shm")
      add_rank_suite(${folder}.ranks.${backend}.5
        FILTER *Attention*:*Halos*:Convolution.*:*Pooling.*:*Experts*)
    endif()
    if(folder STREQUAL "training")
      add_rank_suite(${folder}.ranks.${backend}.6 LABEL stress FILTER EveryLayout.*)
      add_rank_suite(${folder}.ranks.${backend}.8 LABEL stress FILTER EveryLayout.* SLOW)
    endif()
  endforeach()
  # The digits are the ranks' hosts, which are unequal, and not in the order of the ranks.
  if(NOT unprivileged AND SHARDWISE_TEST_DEVICE STREQUAL "cpu")
    if(folder STREQUAL "parallel")
      add_rank_suite(${folder}.hosts0100.auto.4 LABEL root)
      add_rank_suite(${folder}.hosts0122.auto.4 LABEL root SLOW)
      add_rank_suite(${folder}.hosts00122.auto.5 LABEL root FILTER *Windows.*:ScratchMemory.* SLOW)
    elseif(folder STREQUAL "training")
      add_rank_suite(${folder}.hosts0011.auto.4 LABEL root SLOW)
    endif()
  endif()
  if(TARGET simulated_gpu)
    add_dependencies(${program} simulated_gpu)
    foreach(job nccl.1 nccl.2 nccl.3 gloo.2)
      add_job(simulated.${job} ${ARGN})
    endforeach()
    if(folder STREQUAL "training")
      add_rank_suite(${folder}.simulated.nccl.4 FILTER EveryLayout.Stages*:Pipeline* SLOW)
      add_rank_suite(${folder}.simulated.nccl.8 FILTER EveryLayout.Stages* SLOW)
    endif()
  endif()
endfunction()

# add_job(KIND.BACKEND.RANKS [ARGUMENTS OF add_test]): a suite of all the program's tests. It reads
# its caller's `folder` and `slow_jobs`.
function(add_job job)
  if(job IN_LIST slow_jobs)
    add_rank_suite(${folder}.${job} SLOW)
  else()
    add_rank_suite(${folder}.${job} ${ARGN})
  endif()
endfunction()

# add_rank_suite(FOLDER.KIND.BACKEND.RANKS [LABEL L] [FILTER F] [SLOW] [ARGUMENTS OF add_test]). It
# reads its caller's `program`.
function(add_rank_suite test)
  cmake_parse_arguments(suite SLOW "LABEL;FILTER" "" ${ARGN})
  string(REPLACE . ";" parts ${test})
  list(POP_BACK parts ranks backend kind)
  set(command $<TARGET_FILE:${program}>)
  if(kind STREQUAL "simulated")
    list(PREPEND command env LD_PRELOAD=libsimulated_gpu.so)
  endif()
  if(kind MATCHES "^hosts([0-9]+)$")
    list(PREPEND command ${CMAKE_CURRENT_SOURCE_DIR}/support/on_hosts.sh
      ${CMAKE_CURRENT_BINARY_DIR}/hosts ${CMAKE_MATCH_1})
  endif()
  if(suite_FILTER)  # only then, since the flag overrides the user's GTEST_FILTER
    list(APPEND command --gtest_filter=${suite_FILTER})
  endif()
  add_ctest(${test} ${suite_UNPARSED_ARGUMENTS}
    COMMAND shardwise_command run -n ${ranks} --no-bind -- ${command})
  # These keep cores busy, unlike most other suites, and the larger ones should start first.
  set_tests_properties(${test} PROPERTIES PROCESSORS 2 COST ${ranks} LABELS "${suite_LABEL}"
    ENVIRONMENT "SHARDWISE_TEST_BACKEND=${backend};OMP_NUM_THREADS=1")
endfunction()

# Call it after the last test has been added.
function(finish_suites)
  get_directory_property(tests TESTS)
  foreach(test IN LISTS tests)
    set(device ${SHARDWISE_TEST_DEVICE})
    if(test MATCHES "\\.simulated")
      set(device simulated)
    endif()
    # c10d's store looks up the name of each address that it connects to. RES_OPTIONS keeps those
    # queries from leaving the machine.
    set_property(TEST ${test} APPEND PROPERTY ENVIRONMENT
      RES_OPTIONS=attempts:0 SHARDWISE_TEST_DEVICE=${device})
    get_test_property(${test} LABELS label)
    if(label STREQUAL "stress")
      set_property(TEST ${test} PROPERTY TIMEOUT 3600)  # for the long form
    else()
      set_property(TEST ${test} PROPERTY TIMEOUT 600)
    endif()
    string(REGEX MATCH "^[^.]+" folder ${test})
    set_property(TEST ${test} APPEND PROPERTY LABELS ${folder})
  endforeach()
  get_directory_property(slow_suites slow_suites)
  set_property(TEST ${slow_suites} APPEND PROPERTY LABELS slow)
  # `./run check` reads this list.
  get_directory_property(folders folders)
  list(SORT folders)
  list(JOIN folders "\n" lines)
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/folders.txt "${lines}\n")
endfunction()
