target_sources(shardwise_core PRIVATE skip_init.cpp)

target_sources(shardwise PRIVATE
  activations.cpp
  channel_sums.cpp
  context/context_attention.cpp
  context/context_split.cpp
  context/local_attention.cpp
  data_shard.cpp
  dropout.cpp
  dropout_scope.cpp
  embedding.cpp
  experts/expert_linear.cpp
  experts/routing.cpp
  gradient_sum.cpp
  inference/attention.cpp
  inference/rows.cpp
  inference/weights.cpp
  labels.cpp
  linear/cpu_matmul.cpp
  linear/linear.cpp
  linear/linear_function.cpp
  linear/linear_lora.cpp
  linear/linear_loss.cpp
  linear/linear_operands.cpp
  linear/linear_spec.cpp
  linear/lora_blocks.cpp
  linear/matmul.cpp
  linear/onednn_matmul.cpp
  look_up.cpp
  model/check_replicas.cpp
  model/fully_shard.cpp
  model/initial_values.cpp
  model/lora.cpp
  model/model_copies.cpp
  model/model_state.cpp
  model/model_tensors.cpp
  model/parallelize.cpp
  model/path_labels.cpp
  model/quantize.cpp
  model/shared_weights.cpp
  model/summary.cpp
  sharded_weight.cpp
  stage_marks.cpp
  sync_batch_norm.cpp
  tiles/conv.cpp
  tiles/conv_weight_grad.cpp
  tiles/halo.cpp
  tiles/pooling.cpp
  tiles/stencil.cpp
  weight_grad_queue.cpp)

if(TARGET torch_cuda)
  add_library(shardwise_cuda OBJECT dropout_mask.cu)
  # CMake before 3.25.2 knows only C++17 for CUDA, which is enough up to LibTorch 2.11 at least.
  set_target_properties(shardwise_cuda shardwise PROPERTIES
    CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED OFF POSITION_INDEPENDENT_CODE ON)
  target_include_directories(shardwise_cuda PRIVATE ${private_includes})
  target_link_libraries(shardwise_cuda PRIVATE torch)
  target_sources(shardwise PRIVATE $<TARGET_OBJECTS:shardwise_cuda>)
else()
  target_sources(shardwise PRIVATE dropout_mask_absent.cpp)
endif()
