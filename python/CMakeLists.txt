# The library inside the Python package. pip runs this file, through scikit-build-core. It compiles
# only what the backend needs, and needs nothing but torch and a C++20 compiler.
cmake_minimum_required(VERSION 3.22)
project(shardwise_backend LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Shardwise needs Linux: it uses futexes, /dev/shm and open-file locks.")
endif()
find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)

# Torch's own CMake package is not used: that of a CUDA build needs the CUDA toolkit.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import sys, torch; print(torch.__version__, torch.__path__[0], sys.prefix, sys.base_prefix, sep=';')"
  OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "Shardwise is built against your own torch, which this build cannot import. "
    "Install torch and scikit-build-core, and give pip the option --no-build-isolation.")
endif()
list(POP_FRONT found torch_version torch_folder)
if(torch_version VERSION_LESS 2.10)
  message(FATAL_ERROR "Shardwise needs torch 2.10 or later; ${torch_folder} has ${torch_version}.")
endif()
# A wheel has its headers inside the package, and conda's torch in the environment.
find_path(torch_headers torch/csrc/distributed/c10d/Backend.hpp PATHS ${torch_folder} ${found}
  PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE REQUIRED)

cmake_path(GET PROJECT_SOURCE_DIR PARENT_PATH root)
set(sources
  parallel/backend/backend.cpp
  parallel/backend/backend_work.cpp
  parallel/backend/call_scheduler.cpp
  parallel/backend/collective_calls.cpp
  parallel/backend/point_to_point_calls.cpp
  parallel/backend/process_group.cpp
  parallel/collectives/arguments.cpp
  parallel/collectives/call_steps.cpp
  parallel/collectives/partition.cpp
  parallel/collectives/windows.cpp
  parallel/collectives/wire_format.cpp
  parallel/groups/backward_passes.cpp
  parallel/groups/call_queue.cpp
  parallel/groups/call_signature.cpp
  parallel/groups/communicator.cpp
  parallel/groups/group.cpp
  parallel/groups/work.cpp
  python/operators.cpp
  src/launch/rendezvous.cpp
  src/memory/memory_pool.cpp
  src/memory/page_pool.cpp
  src/transport/c10d/c10d_transport.cpp
  src/transport/c10d/gloo_backend.cpp
  src/transport/c10d/gloo_connection.cpp
  src/util/threads.cpp)
list(TRANSFORM sources PREPEND ${root}/)
file(GLOB transports CONFIGURE_DEPENDS ${root}/src/transport/*.cpp ${root}/src/transport/hosts/*.cpp
  ${root}/src/transport/liveness/*.cpp ${root}/src/transport/shm/*.cpp)
add_library(shardwise_backend MODULE ${sources} ${transports})
include(${root}/cmake/reduce_kernels.cmake)
add_reduce_kernels(shardwise_backend)

# Most of the time goes into LibTorch's headers, which a unity build reads once.
set_target_properties(shardwise_backend PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
  CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON CXX_SCAN_FOR_MODULES OFF
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_compile_definitions(shardwise_backend PRIVATE NDEBUG USE_DISTRIBUTED USE_C10D_GLOO)
target_include_directories(shardwise_backend PRIVATE ${root} ${root}/src ${root}/include)
target_include_directories(shardwise_backend SYSTEM PRIVATE
  ${torch_headers} ${torch_headers}/torch/csrc/api/include)
if(NOT EXISTS ${torch_headers}/gloo/algorithm.h)
  target_include_directories(shardwise_backend PRIVATE ${root}/src/transport/c10d/gloo_stand_in)
endif()
# The C++ library comes first, for the reason in cmake/library.cmake. No path to torch's libraries
# is recorded, since `import torch` has loaded them.
target_link_libraries(shardwise_backend PRIVATE -l:libstdc++.so.6
  ${torch_folder}/lib/libtorch_cpu.so ${torch_folder}/lib/libc10.so Threads::Threads)
target_link_options(shardwise_backend PRIVATE LINKER:--no-undefined)

file(WRITE ${PROJECT_BINARY_DIR}/torch_version.txt "${torch_version}\n")
install(TARGETS shardwise_backend DESTINATION shardwise)
install(FILES ${PROJECT_BINARY_DIR}/torch_version.txt DESTINATION shardwise)
