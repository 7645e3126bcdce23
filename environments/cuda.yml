# The environment for NVIDIA GPUs: the oldest LibTorch that Shardwise supports, and GCC.
channels:
  - conda-forge
dependencies:
  - libtorch=2.10.0=cuda130*
  - cuda-version=13.0
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-nvrtc-dev
  - cuda-nvtx-dev
  - libcublas-dev
  - libcusolver-dev
  - libcusparse-dev
  - nccl=2.29.3  # the version that this LibTorch was built with
  - gxx=14
  - ccache
  - cmake
  - ninja
  - yaml-cpp
  - gtest
  - gmock
  - nlohmann_json
  - cli11
  - libhwy
  - python
  - matplotlib-base
  - tokenizers
  - huggingface_hub
  - jinja2
