"""Times Shardwise beside Megatron-Core, DTensor, DistributedDataParallel, Gloo and Open MPI."""
