#!/usr/bin/env bash
# check.sh PREFIX FOLDER: the example programs and layouts of release afeb3c9 must build against the
# package that is installed in PREFIX, and run. It works in FOLDER. ./run package-check calls it.
#
# The archive holds that release's files, unchanged. Never make it again.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
prefix=$1
mkdir "$2" && cd "$2"
tar -xf "$here/../fixtures/release_afeb3c9.tar.gz"
cp "$here/CMakeLists.txt" "$here/headers.txt" .

cmake -S . -B build -DCMAKE_PREFIX_PATH="$prefix" --log-level=ERROR
cmake --build build --parallel "$(nproc)"
export PATH=$PWD/build/bin:$prefix/bin:$PATH CUDA_VISIBLE_DEVICES='' HF_HUB_OFFLINE=1

# prints TEXT COMMAND...: the command must succeed, and its output must contain TEXT.
prints() {
  local text=$1
  shift
  echo "$*"
  "$@" >output.log 2>&1 && grep -qF "$text" output.log && return
  cat output.log >&2
  echo "release check: '$*' failed, or did not print '$text'" >&2
  exit 1
}

prints 'verify: ok' cmake --build build --target run
prints 'verify: ok' shardwise run -n 3 -- contrastive configs/contrastive.yaml
prints 'verify: ok' shardwise run -n 8 -- tiles configs/tiles.yaml
for job in 2:tensor2 3:tensor_all 4:data2_tensor2; do
  prints 'Sample:' shardwise run -n "${job%:*}" -- demo --steps 2 --layout "configs/${job#*:}.yaml" examples
done
prints '"data":[[0,2],[1,3]]' shardwise layout configs/data2_tensor2.yaml -n 4 --json
# The release's own test of its language model, against transformers.
prints 'OK' python tests/training/tiny_models.py -k test_gpt2 -k test_a_resumed_training
