shardwise_add_program(language_model
  language_model/checkpointer.cpp
  language_model/dataset.cpp
  language_model/divergence.cpp
  language_model/finetune.cpp
  language_model/generator.cpp
  language_model/main.cpp
  language_model/memory_check.cpp
  language_model/memory_estimate.cpp
  language_model/progress.cpp
  language_model/settings.cpp
  language_model/stop_signal.cpp
  language_model/stream.cpp
  language_model/training_plan.cpp)
target_link_libraries(language_model PRIVATE shardwise::models nlohmann_json::nlohmann_json)

shardwise_add_program(demo demo/corpus.cpp demo/main.cpp)
target_link_libraries(demo PRIVATE shardwise::models)
target_compile_definitions(demo PRIVATE SHARDWISE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

shardwise_add_program(resnet resnet/main.cpp)

foreach(name context contrastive convolution experts pipeline tiles)
  shardwise_add_program(${name} ${name}.cpp)
endforeach()
shardwise_add_program(starter starter/train.cpp)  # as it is, its CMakeLists.txt is for users
