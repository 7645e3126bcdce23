# For the tests and benchmarks: the target `python_package` builds the wheel with pip, as a user
# would, and installs it into the folder `python_site`.

set(python_site ${PROJECT_BINARY_DIR}/python/site)
find_package(Python3 REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python3_EXECUTABLE} -m pip show --quiet torch OUTPUT_QUIET ERROR_QUIET
  RESULT_VARIABLE lacks_torch)
execute_process(COMMAND ${Python3_EXECUTABLE} -c "import scikit_build_core" ERROR_QUIET
  RESULT_VARIABLE lacks_builder)
if(lacks_torch OR lacks_builder OR CMAKE_CXX_FLAGS MATCHES -fsanitize)
  message(NOTICE "Shardwise leaves out the Python package, which needs torch, scikit-build-core, "
    "and no sanitizer.")
  return()
endif()

file(GLOB_RECURSE package_sources CONFIGURE_DEPENDS
  python/*.cpp python/*.py python/*.txt parallel/*.cpp parallel/*.h src/*.cpp src/*.h)
set(pip ${Python3_EXECUTABLE} -m pip --quiet --disable-pip-version-check)
add_custom_command(OUTPUT ${python_site}/shardwise/libshardwise_backend.so
  DEPENDS ${package_sources} pyproject.toml VERBATIM COMMENT "Building the Python package"
  COMMAND ${CMAKE_COMMAND} -E rm -rf ${python_site}
  COMMAND ${pip} install --no-build-isolation --no-deps --no-index --root-user-action=ignore
    --config-settings=build-dir=${PROJECT_BINARY_DIR}/python/build --target ${python_site}
    ${PROJECT_SOURCE_DIR})
add_custom_target(python_package ALL DEPENDS ${python_site}/shardwise/libshardwise_backend.so)

# Never built: it gives clang-tidy the flags for this file.
add_library(python_operators OBJECT EXCLUDE_FROM_ALL python/operators.cpp)
target_include_directories(python_operators PRIVATE ${private_includes} include)
target_link_libraries(python_operators PRIVATE torch Threads::Threads)
shardwise_use_pch(python_operators library_pch)
