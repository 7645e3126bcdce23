# The development environment that ./run makes. Keep clangxx and clang-tools at one version:
# clang-tidy reads the compiler's precompiled header. cpu.txt lists what comes from PyPI.
channels:
  - conda-forge
dependencies:
  - libtorch=2.14.1=cpu_mkl*
  - pytorch=2.14.1=cpu_mkl*
  - clangxx=22
  - clang-tools=22
  - llvm-openmp
  - lld
  - ccache
  - cmake
  - ninja
  - yaml-cpp
  - gtest
  - gmock
  - nlohmann_json
  - cli11
  - libhwy
  - openmpi
  - python
  - pip
  - accelerate
  - matplotlib-base
  - pillow
  - transformers
  - tokenizers
  - huggingface_hub
  - jinja2
  - safetensors
  - ruff
  - mypy
  - shellcheck
