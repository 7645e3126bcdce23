# What ctest runs.

set(SHARDWISE_TEST_DEVICE cpu CACHE STRING "Where the tests compute: cpu or cuda")
if(SHARDWISE_TEST_DEVICE STREQUAL "cpu")
  set(backends shm gloo)
else()
  set(backends gloo nccl)
endif()

add_test(NAME unit COMMAND unit_tests)

foreach(backend IN LISTS backends)
  foreach(ranks 1 2 3 4 6 8)
    set(name ranks.${backend}.${ranks})
    set(filter "*")
    if(ranks GREATER 4)
      set(filter "EveryLayout.*")
    endif()
    add_test(NAME ${name} COMMAND shardwise_command run -n ${ranks} --no-bind --
      $<TARGET_FILE:rank_tests> --gtest_filter=${filter})
    set_tests_properties(${name} PROPERTIES PROCESSORS ${ranks}
      ENVIRONMENT "SHARDWISE_TEST_BACKEND=${backend};OMP_NUM_THREADS=1")
  endforeach()
endforeach()

# Parts of job_tests that are slow, or need something of the machine, run under names of their own.
set(named_filters "")
macro(add_job_test name filter)
  add_test(NAME ${name} COMMAND job_tests --gtest_filter=${filter})
  string(APPEND named_filters ":${filter}")
endmacro()
macro(leave_out filter reason)
  message(NOTICE "Shardwise leaves out the tests ${filter}, which need ${reason}.")
  string(APPEND named_filters ":${filter}")
endmacro()

function(add_python_test name script)
  add_test(NAME ${name} COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/${script})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT HF_HUB_OFFLINE=1
    ENVIRONMENT_MODIFICATION PATH=path_list_prepend:${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endfunction()

add_job_test(failures "*/Failures.*")
add_job_test(stress "Stress.*")
add_job_test(python.ddp "PyTorch.*")
add_python_test(python.checkpoint training/checkpoint/open_checkpoint.py)
if(SHARDWISE_BUILD_EXAMPLES)
  add_job_test(examples "Demo.*:Examples.*")
  add_job_test(python.torchrun "Torchrun.*")
  add_job_test(mpirun "Mpirun.*")
  add_python_test(python.models examples/tiny_models.py)
else()
  leave_out("Demo.*:Examples.*:Torchrun.*:Mpirun.*" "the examples")
endif()
execute_process(COMMAND unshare --mount --net true RESULT_VARIABLE unprivileged ERROR_QUIET)
if(unprivileged)
  leave_out("SmallSharedMemory.*:TwoHosts.*" "root, to make namespaces")
else()
  add_job_test(namespaces "SmallSharedMemory.*:TwoHosts.*")
endif()
add_test(NAME jobs COMMAND job_tests --gtest_filter=-${named_filters})

# c10d's store looks up the name of each address that it connects to. RES_OPTIONS keeps those
# questions from leaving the machine.
get_directory_property(all_tests TESTS)
set_property(TEST ${all_tests} APPEND PROPERTY ENVIRONMENT
  RES_OPTIONS=attempts:0 SHARDWISE_TEST_DEVICE=${SHARDWISE_TEST_DEVICE})
set_property(TEST ${all_tests} PROPERTY TIMEOUT 600)
set_property(TEST stress PROPERTY TIMEOUT 3600)  # its full form
