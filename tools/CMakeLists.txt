add_executable(shardwise_command
  cores.cpp
  layout_command.cpp
  main.cpp
  output_queue.cpp
  output_relay.cpp
  rank_process.cpp
  run_command.cpp
  schedule_drawing.cpp
  supervisor.cpp)
add_executable(shardwise::command ALIAS shardwise_command)
set_target_properties(shardwise_command PROPERTIES OUTPUT_NAME shardwise EXPORT_NAME command)
target_include_directories(shardwise_command PRIVATE ../src)
target_compile_definitions(shardwise_command PRIVATE SHARDWISE_VERSION="${PROJECT_VERSION}")
target_link_libraries(shardwise_command PRIVATE
  shardwise::shardwise CLI11::CLI11 nlohmann_json::nlohmann_json util)
