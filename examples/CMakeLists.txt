shardwise_add_program(demo demo/corpus.cpp demo/main.cpp demo/transformer.cpp)
target_compile_definitions(demo PRIVATE SHARDWISE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
shardwise_add_program(contrastive contrastive.cpp)
shardwise_add_program(tiles tiles.cpp)
