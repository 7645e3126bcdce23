target_sources(shardwise_core PRIVATE groups/call_queue.cpp)

target_sources(shardwise PRIVATE
  collectives/all_to_all.cpp
  collectives/arguments.cpp
  collectives/barrier.cpp
  collectives/broadcast.cpp
  collectives/call_steps.cpp
  collectives/duplicate_group.cpp
  collectives/gather.cpp
  collectives/partition.cpp
  collectives/point_to_point.cpp
  collectives/primitives.cpp
  collectives/reduce.cpp
  collectives/replicated_inputs.cpp
  collectives/rng_state.cpp
  collectives/sparse_sum.cpp
  collectives/tensor_metadata.cpp
  collectives/value_collectives.cpp
  collectives/windows.cpp
  collectives/wire_format.cpp
  groups/backward_passes.cpp
  groups/call_signature.cpp
  groups/communicator.cpp
  groups/communicator_factory.cpp
  groups/group.cpp
  groups/process_group_manager.cpp
  groups/work.cpp
  losses/losses.cpp
  losses/row_losses.cpp
  losses/vocabulary.cpp
  sharding/placement.cpp
  sharding/replicas.cpp
  sharding/split.cpp)
