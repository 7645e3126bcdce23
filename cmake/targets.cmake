# Settings for this project's own targets. Directory scope keeps them from a parent project.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

# -fPIC for programs too: a precompiled header serves only files compiled as it was.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fPIC;-Wall;-Wextra>")
if(SHARDWISE_WARNINGS_AS_ERRORS)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror>")
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC raises this falsely wherever the optimiser inlines c10::SmallVector's constructor.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wno-maybe-uninitialized>")
  if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    # And GCC 12 these, on a literal plus a temporary std::string.
    add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict;-Wno-stringop-overflow>")
  endif()
elseif(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  # Without the timestamp, ccache can reuse the precompiled header.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:SHELL:-Xclang -fno-pch-timestamp>")
endif()

# shardwise_add_pch(NAME HEADER...): headers that are parsed once, for every target that uses NAME.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/pch_anchor.cpp CONTENT "")
function(shardwise_add_pch name)
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/pch_anchor.cpp)
  target_precompile_headers(${name} PRIVATE ${ARGN})
endfunction()

function(shardwise_use_pch target pch)
  get_property(definitions TARGET ${pch} PROPERTY COMPILE_DEFINITIONS)
  target_compile_definitions(${target} PRIVATE ${definitions})
  if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
    target_precompile_headers(${target} REUSE_FROM ${pch})
  endif()
endfunction()

# The library's leaves out torch/torch.h. Clang would instantiate the virtual functions of every
# stock module and optimizer again in each file, which takes 1.6 s of a small file's 2.2 s.
shardwise_add_pch(library_pch <ATen/ATen.h> <torch/csrc/autograd/custom_function.h>
  <torch/csrc/distributed/c10d/Backend.hpp> <torch/csrc/distributed/c10d/Store.hpp>
  <torch/nn/cloneable.h> <torch/nn/pimpl.h> <filesystem> <thread>)
target_link_libraries(library_pch PRIVATE torch Threads::Threads)
# Without NDEBUG, at::RecordFunction has one more member than it has inside LibTorch, and the library
# would read the wrong ones. So the library has it in a debug build too.
target_compile_definitions(library_pch PRIVATE NDEBUG)

shardwise_add_pch(program_pch <torch/torch.h> <filesystem> <thread>)
target_link_libraries(program_pch PRIVATE torch Threads::Threads)

function(shardwise_add_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE shardwise::shardwise CLI11::CLI11)
  shardwise_use_pch(${name} program_pch)
endfunction()
