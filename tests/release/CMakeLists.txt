# Builds a release's examples, unchanged, against an installed Shardwise. check.sh unpacks them
# beside this file.
cmake_minimum_required(VERSION 3.22)
project(released_examples LANGUAGES CXX)

set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
find_package(shardwise 0.1 REQUIRED)
find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

# Only the build's speed is set here: no optimisation, and one precompiled header.
set(CMAKE_BUILD_TYPE None)
add_compile_options(-fPIC "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")

# Every header that was released must still be there.
file(STRINGS headers.txt headers)
list(TRANSFORM headers REPLACE ".+" "#include <\\0>\n")
file(WRITE ${PROJECT_BINARY_DIR}/headers.cpp ${headers})
add_library(headers OBJECT ${PROJECT_BINARY_DIR}/headers.cpp)
target_link_libraries(headers PRIVATE shardwise::shardwise)
# The release precompiled these too, and its examples rely on what they declare.
target_precompile_headers(headers PRIVATE
  <torch/torch.h> <torch/csrc/distributed/c10d/Backend.hpp> <filesystem> <thread>)

# The two functions that the release's examples/CMakeLists.txt calls.
function(shardwise_use_pch target)
  target_precompile_headers(${target} REUSE_FROM headers)
endfunction()
function(shardwise_add_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE shardwise::shardwise CLI11::CLI11)
  shardwise_use_pch(${name})
endfunction()
add_subdirectory(examples)

# The starter once more, through the CMakeLists.txt that users copied.
add_subdirectory(examples/starter starter)
shardwise_use_pch(train)
