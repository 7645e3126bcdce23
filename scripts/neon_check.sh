#!/usr/bin/env bash
# Builds the Highway kernels and their tests for aarch64, and runs them under qemu. That shows
# their results, and nothing about their speed. `./run stress neon` calls it.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=scripts/environment.sh
source "$root/scripts/environment.sh"
cd "$root"

gtest=${GOOGLETEST_SOURCE:-/usr/src/googletest}
if [[ ! -f $gtest/googletest/src/gtest-all.cc ]]; then
  echo "This needs GoogleTest's sources. Install Debian's package googletest, or set" \
    "GOOGLETEST_SOURCE to a checkout." >&2
  exit 2
fi
ensure_environment arm
# Only Highway's headers: the folder around them has those of x86-64 libraries.
mkdir -p build/arm/include
ln -sfn "$CONDA_PREFIX/include/hwy" build/arm/include/hwy

compile=(.env/arm/bin/aarch64-conda-linux-gnu-g++ -std=c++20 -Isrc -isystem build/arm/include)
for part in googletest googlemock; do compile+=(-isystem "$gtest/$part/include" -I"$gtest/$part"); done
"${compile[@]}" -O3 -ffp-contract=off -Wall -Wextra -Werror -c src/kernels/vector_kernels.cpp \
  -o build/arm/kernels.o
"${compile[@]}" -static -pthread tests/kernels/{gelu,matmul,rows}_test.cpp \
  src/kernels/{attention,flash_attention,scratch}.cpp \
  "$gtest"/googletest/src/{gtest-all,gtest_main}.cc "$gtest/googlemock/src/gmock-all.cc" \
  build/arm/kernels.o -o build/arm/matmul_test
# The oldest 64-bit core, so that an instruction beyond the baseline would fail.
.env/arm/bin/qemu-execve-aarch64 -cpu cortex-a53 build/arm/matmul_test --gtest_filter='-*portable*' |
  tee build/arm/log
grep -q 'OK.*neon_packed' build/arm/log
