cmake_minimum_required(VERSION 3.22)
project(train LANGUAGES CXX)

set(SHARDWISE_GIT "" CACHE STRING "A git URL to build Shardwise from; empty: use an installed one")
set(SHARDWISE_GIT_TAG main CACHE STRING "Its branch, tag or commit")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

if(SHARDWISE_GIT)
  include(FetchContent)
  FetchContent_Declare(shardwise GIT_REPOSITORY ${SHARDWISE_GIT} GIT_TAG ${SHARDWISE_GIT_TAG})
  FetchContent_MakeAvailable(shardwise)
else()
  find_package(shardwise 0.1 REQUIRED)
endif()

add_executable(train train.cpp)
target_link_libraries(train PRIVATE shardwise::shardwise)

# cmake --build build --target run
add_custom_target(run USES_TERMINAL
  COMMAND shardwise::command run -n 2 -- $<TARGET_FILE:train> ${PROJECT_SOURCE_DIR}/layout.yaml)
add_dependencies(run train)
