# The first program that scripts/gpu_check.sh builds. It shares the library's precompiled header, so
# that it waits for no other, and must therefore be optimised as the library is.
add_executable(pair_check ${CMAKE_CURRENT_LIST_DIR}/pair_check.cpp)
get_target_property(pair_options pair_check COMPILE_OPTIONS)
list(REMOVE_ITEM pair_options -O0)
set_target_properties(pair_check PROPERTIES COMPILE_OPTIONS "${pair_options}")
target_link_libraries(pair_check PRIVATE shardwise::shardwise)
shardwise_use_pch(pair_check library_pch)
add_to_check(gpu pair_check shardwise_command)

foreach(backend IN LISTS backends)
  add_test(NAME gpu.pair.${backend} COMMAND shardwise_command run -n 3 --no-bind --
    $<TARGET_FILE:pair_check>
    "parallel: {tensor: 3, backend: ${backend}, device: ${SHARDWISE_TEST_DEVICE}, share_gpus: true}")
  set_tests_properties(gpu.pair.${backend} PROPERTIES ENVIRONMENT OMP_NUM_THREADS=1)
endforeach()
if(TARGET simulated_gpu)
  add_to_check(gpu simulated_gpu)
  add_test(NAME gpu.simulated COMMAND shardwise_command run -n 3 --no-bind --
    env LD_PRELOAD=libsimulated_gpu.so $<TARGET_FILE:pair_check>
    "parallel: {tensor: 3, backend: nccl, device: cuda, share_gpus: true}")
  set_tests_properties(gpu.simulated PROPERTIES ENVIRONMENT OMP_NUM_THREADS=1)
endif()
