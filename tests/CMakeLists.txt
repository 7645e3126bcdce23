# Every test, by the folder of the code that it tests. suites.cmake defines the kinds of test, and
# docs/contributing/testing.md describes them.
include(suites.cmake)

if(TARGET simulated_gpu)
  add_tensor_tests(simulated_gpu device_test.cpp nccl_test.cpp)
  target_include_directories(simulated_gpu_tensor_tests PRIVATE simulated_gpu/stand_in)
  target_link_libraries(simulated_gpu_tensor_tests PRIVATE simulated_gpu support_gpu)
endif()

add_plain_tests(util dotted_path_test.cpp)
add_tensor_tests(util threads_test.cpp)

add_tensor_tests(kernels reduce_test.cpp)
add_plain_tests(kernels gelu_test.cpp kernel_choice_test.cpp matmul_test.cpp rows_test.cpp)

add_tensor_tests(memory memory_pool_test.cpp)

add_plain_tests(config grid_test.cpp layout_test.cpp)

add_plain_tests(schedule balance_test.cpp schedule_test.cpp LABEL stress)

add_plain_tests(transport stress_test.cpp LABEL stress)
add_suite(transport faults "*/FaultRounds.*" SHARDS 4 LABEL stress)
add_plain_tests(transport/liveness
  blocking_worker_test.cpp failure_test.cpp processes_test.cpp segment_test.cpp)
add_suite(transport/liveness processes "*/Processes.*" SHARDS 2)
set(failures "*/Failures.*:*/InFlight.*:*/UncheckedMistakes.*")
add_suite(transport/liveness failures ${failures} SHARDS 5)
if(TARGET simulated_gpu)
  add_suite(transport/liveness simulated ${failures} SHARDS 4)
endif()
add_plain_tests(transport/shm send_buffer_writer_test.cpp shared_memory_test.cpp)
add_tensor_tests(transport/c10d c10d_transport_test.cpp nccl_version_test.cpp)

add_tensor_tests(launch device_test.cpp rendezvous_test.cpp)
add_plain_tests(launch environment_test.cpp launchers_test.cpp namespaces_test.cpp SHARDS 2)
add_suite(launch namespaces "SmallSharedMemory.*:TwoHosts.*" SHARDS 2 LABEL root)
add_library(other_libtorch MODULE launch/other_libtorch.cpp)
add_dependencies(launch_plain_tests other_libtorch)
target_compile_definitions(launch_plain_tests PRIVATE
  OTHER_LIBTORCH="$<TARGET_FILE:other_libtorch>" LIBTORCH_VERSION="${Torch_VERSION}")

add_plain_tests(safetensors checksum_test.cpp header_test.cpp)

add_rank_tests(parallel/groups
  call_scope_test.cpp counters_test.cpp manager_test.cpp mismatch_test.cpp)
add_rank_tests(parallel/collectives
  async_test.cpp collectives_test.cpp cuda_test.cpp dtypes_test.cpp point_to_point_test.cpp
  primitives_test.cpp windows_test.cpp)
add_tensor_tests(parallel/collectives partition_test.cpp)
add_rank_tests(parallel/backend c10d_backend_test.cpp)
add_rank_tests(parallel/sharding replicas_test.cpp)
add_plain_tests(parallel/sharding run_test.cpp)
add_rank_tests(parallel/losses losses_test.cpp vocabulary_test.cpp)

add_tensor_tests(layers activations_test.cpp)
add_rank_tests(layers dropout_test.cpp embedding_test.cpp inference_test.cpp
  sync_batch_norm_test.cpp)
add_rank_tests(layers/linear
  linear_function_test.cpp linear_loss_test.cpp linear_test.cpp rounding_test.cpp)
add_tensor_tests(layers/linear matmul_test.cpp)
add_test(NAME layers/linear.tensors.limited_onednn
  COMMAND layers_linear_tensor_tests --gtest_filter=*EachProduct*)
set_tests_properties(layers/linear.tensors.limited_onednn PROPERTIES
  ENVIRONMENT ONEDNN_MAX_CPU_ISA=AVX2)
add_suite_with_kernels(aten)
if(TARGET hwy::hwy)
  add_suite_with_kernels(portable)
endif()
add_rank_tests(layers/context attention_test.cpp)
add_plain_tests(layers/context query_blocks_test.cpp)
add_rank_tests(layers/tiles conv_test.cpp halo_test.cpp)
add_rank_tests(layers/experts experts_test.cpp)
add_rank_tests(layers/model
  initial_values_test.cpp lora_test.cpp model_state_test.cpp parallelize_test.cpp quantize_test.cpp
  shared_weights_test.cpp)

add_rank_tests(training layouts_test.cpp recompute_test.cpp split_sample_test.cpp
  step_cost_test.cpp zero_test.cpp)
add_tensor_tests(training recompute_property_test.cpp)
add_rank_tests(training/data_parallel
  float32_gradients_test.cpp gradients_test.cpp sampler_test.cpp steps_test.cpp)
add_plain_tests(training/data_parallel pytorch_ddp_test.cpp LABEL pytorch)
add_rank_tests(training/optim adamw_test.cpp clip_test.cpp)
add_rank_tests(training/checkpoint
  checkpoint_test.cpp quantized_test.cpp resume_test.cpp safetensors_test.cpp
  save_safetensors_test.cpp)
add_plain_tests(training/checkpoint interrupted_save_test.cpp)
add_suite(training/checkpoint stress "Stress.*" LABEL stress)
add_python_test(training/checkpoint open_checkpoint.py LABEL transformers)
add_rank_tests(training/pipeline
  layouts_test.cpp mistakes_test.cpp pipeline_test.cpp whole_model_test.cpp)
add_rank_tests(training/verify verify_test.cpp)

add_rank_tests(models decoder_test.cpp generate_test.cpp memory_saving_test.cpp
  split_sample_test.cpp stages_test.cpp)
target_link_libraries(models_ranks PUBLIC shardwise::models)
add_executable(answer_for_folders models/answer_for_folders.cpp)
use_tensors(answer_for_folders)
target_link_libraries(answer_for_folders PRIVATE shardwise::models nlohmann_json::nlohmann_json)
add_python_test(models families_test.py LABEL transformers)
add_to_check(models answer_for_folders)

if(TARGET python_package)
  foreach(script clients collectives failures package)
    add_python_test(python ${script}_test.py LABEL pytorch)
  endforeach()
  if(NOT unprivileged)
    add_python_test(python hosts_test.py LABEL root)
  endif()
  add_to_check(python python_package)
endif()

add_plain_tests(tools command_test.cpp cores_test.cpp ../../tools/cores.cpp SHARDS 2)

include(gpu/pair_check.cmake)

if(SHARDWISE_BUILD_EXAMPLES)
  add_plain_tests(examples demo_test.cpp programs_test.cpp)
  add_suite(examples torchrun "Torchrun.*" LABEL pytorch)
  add_suite(examples mpirun "Mpirun.*" LABEL mpirun)
  add_python_test(examples model_adapters_test.py LABEL transformers)
  add_python_test(examples model_answers_test.py LABEL transformers)
  add_python_test(examples model_chat_test.py LABEL transformers)
  add_python_test(examples model_finetuning_test.py LABEL transformers SLOW)
  add_python_test(examples model_training_data_test.py LABEL transformers)
  add_python_test(examples model_inputs_test.py LABEL transformers)
  add_python_test(examples model_experts_test.py LABEL transformers)
  add_python_test(examples resnet_test.py LABEL transformers)
  add_to_check(examples context contrastive convolution demo experts language_model pipeline resnet
    tiles)
else()
  message(NOTICE "Shardwise leaves out the tests of the examples, since those are not built.")
endif()

add_python_test(scripts chat_text_test.py LABEL transformers)
add_python_test(scripts check_includes_test.py)
add_python_test(scripts gpu_check_test.py)

# The manual's links must lead somewhere, and its C++ examples must compile.
add_python_test(manual links_test.py)
file(GLOB_RECURSE pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/docs/*.md)
list(APPEND pages ${PROJECT_SOURCE_DIR}/README.md)
add_custom_command(OUTPUT manual_examples.cxx DEPENDS manual/extract_examples.py ${pages} VERBATIM
  COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/manual/extract_examples.py
    manual_examples.cxx ${pages})
add_library(manual_examples OBJECT manual_examples.cxx)
target_compile_options(manual_examples PRIVATE -Wno-unused -Wno-unused-result -Wno-return-type)
use_tensors(manual_examples)
add_to_check(manual manual_examples)

if(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
  include(sanitized.cmake)
endif()

finish_suites()
