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

# LibTorch's headers are parsed once, here, for every target that calls shardwise_use_pch.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/pch_anchor.cpp CONTENT "")
add_library(shardwise_pch OBJECT ${PROJECT_BINARY_DIR}/pch_anchor.cpp)
target_link_libraries(shardwise_pch PRIVATE torch Threads::Threads)
target_precompile_headers(shardwise_pch PRIVATE
  <torch/torch.h> <torch/csrc/distributed/c10d/Backend.hpp> <filesystem> <thread>)

function(shardwise_use_pch target)
  if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
    target_precompile_headers(${target} REUSE_FROM shardwise_pch)
  endif()
endfunction()

function(shardwise_add_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE shardwise::shardwise CLI11::CLI11)
  shardwise_use_pch(${name})
endfunction()
