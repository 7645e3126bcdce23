# add_kernel(TARGET FILE [FLAG...]): a source in src/kernels. It gets no fused multiply-add, so that
# every instruction set gives the same bits. Flags of its own also keep it out of a unity build.
function(add_kernel target file)
  cmake_path(SET source NORMALIZE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../src/kernels/${file})
  target_sources(${target} PRIVATE ${source})
  set_property(SOURCE ${source} TARGET_DIRECTORY ${target}
    PROPERTY COMPILE_OPTIONS -O3 -ffp-contract=off ${ARGN})
endfunction()

# The reductions of shm, for the library and for the Python package.
function(add_reduce_kernels target)
  add_kernel(${target} reduce.cpp)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_kernel(${target} reduce_avx2.cpp -mavx2 -mf16c)
    add_kernel(${target} reduce_avx512.cpp -mavx512f -mavx512bw -mf16c -mprefer-vector-width=512)
  endif()
endfunction()
