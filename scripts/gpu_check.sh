#!/usr/bin/env bash
# Runs the test suite on a GPU machine that has no network: only a pip-installed PyTorch, a C++
# compiler, nvcc, CMake and ninja. Run `./run gpu-pack` elsewhere first, and bring .gpu-pack/.
#
#   scripts/gpu_check.sh [--device cpu] [CTEST ARGS]
#
# `--device cpu` rehearses all of it on a machine without a GPU.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
build=build/gpu-check
device=cuda
if [[ ${1:-} == --device && $# -ge 2 ]]; then
  device=$2
  shift 2
fi
if [[ ! -d .gpu-pack/include ]]; then
  echo "There is no .gpu-pack/. Make it with ./run gpu-pack on a machine that has a network." >&2
  exit 2
fi

torch_cmake=$(python3 - "$device" <<'END'
import sys
import torch
gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
print("PyTorch", torch.__version__, "with GPUs:", gpus, file=sys.stderr)
if sys.argv[1] == "cuda" and not gpus:
    sys.exit("PyTorch sees no GPU. To rehearse without one, pass --device cpu.")
print(torch.utils.cmake_prefix_path)
END
)

# LibTorch's CMake files find the architecture of a GPU that is there, and otherwise need one.
[[ $device == cuda ]] || export TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-9.0}
cmake -S . -B $build -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE="-O1 -DNDEBUG" \
  -DCMAKE_PREFIX_PATH="$PWD/.gpu-pack;$torch_cmake" -DSHARDWISE_TEST_DEVICE="$device"
cmake --build $build --parallel "$(nproc)"
echo "Built in $SECONDS s."

absent='^$'
command -v mpirun >/dev/null || absent+='|mpirun'
command -v ip >/dev/null || absent+='|root'
python3 -c 'import transformers' 2>/dev/null || absent+='|transformers'
[[ $absent == '^$' ]] || echo "Left out for lack of mpirun, ip or transformers, by label: ${absent#*|}"
ctest --test-dir $build --output-on-failure --no-tests=error --parallel "$(nproc)" \
  --label-exclude "$absent" "$@"
echo "Passed on $device in $SECONDS s."
