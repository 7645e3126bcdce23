# Small programs without LibTorch that have a sanitizer of their own.

include(CheckCXXSourceCompiles)
function(check_sanitizer name source result)
  set(CMAKE_REQUIRED_FLAGS -fsanitize=${name})
  set(CMAKE_REQUIRED_LINK_OPTIONS -fsanitize=${name})
  set(CMAKE_REQUIRED_QUIET ON)
  check_cxx_source_compiles("${source}" ${result})
  if(NOT ${result})
    message(NOTICE "Shardwise leaves out the tests that need -fsanitize=${name}.")
  endif()
endfunction()

# The program's first source is its own. The rest are the library's, which are linted there.
function(add_sanitized name sanitizer main)
  add_library(${name}_parts OBJECT ${ARGN})
  set_target_properties(${name}_parts PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_include_directories(${name}_parts PUBLIC . ../src ../include)
  target_compile_options(${name}_parts PUBLIC -fsanitize=${sanitizer} -fno-sanitize-recover=all -O1 -g1)
  target_link_libraries(${name}_parts PUBLIC Threads::Threads nlohmann_json::nlohmann_json)
  add_executable(${name} ${main})
  target_link_libraries(${name} PRIVATE ${name}_parts)
  target_link_options(${name} PRIVATE -fsanitize=${sanitizer})
endfunction()

check_sanitizer(thread "int main() {}" has_thread_sanitizer)
if(has_thread_sanitizer)
  set(protocol kernels/reduce.cpp transport/liveness/call_log.cpp transport/liveness/deadline.cpp
    transport/liveness/failure_detector.cpp transport/liveness/fork_safety.cpp
    transport/liveness/host_registry.cpp transport/liveness/interrupt.cpp
    transport/liveness/segment.cpp
    transport/shm/algorithms.cpp transport/shm/send_buffer_writer.cpp)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND protocol kernels/reduce_avx2.cpp kernels/reduce_avx512.cpp)  # as portable code, here
  endif()
  list(TRANSFORM protocol PREPEND ../src/)
  set(shm_buffers ${PROJECT_SOURCE_DIR}/src/transport/shm/shm_buffers.cpp)
  add_sanitized(threads_as_ranks thread transport/shm/threads_as_ranks.cpp ${protocol} ${shm_buffers})
  add_test(NAME transport/shm.threads COMMAND threads_as_ranks)
  set_tests_properties(transport/shm.threads PROPERTIES LABELS stress)

  # The planted race: the same protocol, except that waiting for a peer does not order its buffer.
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${shm_buffers})
  file(READ ${shm_buffers} source)
  string(REPLACE memory_order_acquire memory_order_relaxed source "${source}")
  file(CONFIGURE OUTPUT racy_shm_buffers.cpp CONTENT "${source}" @ONLY)
  add_sanitized(racy_ranks thread transport/shm/threads_as_ranks.cpp ${protocol}
    ${CMAKE_CURRENT_BINARY_DIR}/racy_shm_buffers.cpp)
  set_target_properties(racy_ranks PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_test(NAME transport/shm.planted_race COMMAND racy_ranks)
  set_tests_properties(transport/shm.planted_race PROPERTIES LABELS stress
    ENVIRONMENT TSAN_OPTIONS=halt_on_error=1 PASS_REGULAR_EXPRESSION "ThreadSanitizer: data race")
  add_to_check(transport/shm threads_as_ranks racy_ranks)
endif()

check_sanitizer(fuzzer,address,undefined
  "extern \"C\" int LLVMFuzzerTestOneInput(const unsigned char*, unsigned long) { return 0; }" has_fuzzer)
if(has_fuzzer)
  add_sanitized(fuzz_parsers fuzzer,address,undefined safetensors/fuzz_parsers.cpp
    ../src/safetensors/checksum.cpp ../src/safetensors/header.cpp ../src/safetensors/json.cpp
    ../src/safetensors/manifest.cpp)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/corpus)
  add_to_check(safetensors fuzz_parsers)
  add_test(NAME safetensors.fuzz
    COMMAND fuzz_parsers -seed=1 -runs=20000 corpus ${CMAKE_CURRENT_SOURCE_DIR}/safetensors/seeds)
endif()
