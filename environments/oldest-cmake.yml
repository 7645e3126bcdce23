# The oldest CMake that Shardwise supports, which ./run cuda-build configures with.
channels:
  - conda-forge
dependencies:
  - cmake=3.22
