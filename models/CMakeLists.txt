# Only the library's public headers are on the include path, as for any other user of it.
add_library(shardwise_models SHARED
  activation.cpp
  adapters/adapter.cpp
  adapters/adapter_config.cpp
  adapters/targets.cpp
  config.cpp
  decode.cpp
  decoder.cpp
  decoder_block.cpp
  families/experts.cpp
  families/family.cpp
  families/gemma3.cpp
  families/gpt2.cpp
  families/llama.cpp
  families/mistral.cpp
  families/mixtral.cpp
  families/phi3.cpp
  families/qwen.cpp
  families/rope.cpp
  folder.cpp
  gated_silu.cpp
  generate.cpp
  kv_cache.cpp
  mixture.cpp
  model_groups.cpp
  pretrained.cpp
  rms_norm.cpp
  rotary.cpp
  sampling.cpp
  stages.cpp)
add_library(shardwise::models ALIAS shardwise_models)
set_target_properties(shardwise_models PROPERTIES
  VERSION ${PROJECT_VERSION} DEFINE_SYMBOL "" EXPORT_NAME models)
target_include_directories(shardwise_models PRIVATE .)
target_link_libraries(shardwise_models
  PUBLIC shardwise PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
shardwise_use_pch(shardwise_models library_pch)

# A parent project builds it only if it links it.
if(NOT SHARDWISE_INSTALL)
  set_target_properties(shardwise_models PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
