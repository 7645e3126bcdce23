shardwise_add_program(bench_all_reduce all_reduce.cpp)
target_include_directories(bench_all_reduce PRIVATE ../src)
