#!/usr/bin/env bash
# Installs the Python package as users do, in fresh virtual environments outside the checkout, and
# runs a stock DistributedDataParallel script in each. It downloads the oldest supported torch from
# PyPI, about 4 GB. ./run stress calls it.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1 PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1
unset PYTHONPATH CMAKE_CXX_COMPILER_LAUNCHER

fail() { echo "install check: $*" >&2 && exit 1; }

# trains ENVIRONMENT
trains() {
  RES_OPTIONS=attempts:0 "$1/bin/python" -m torch.distributed.run --standalone --local-addr=127.0.0.1 \
    --nproc-per-node=2 "$root/tests/python/stock_ddp.py" | tee "$1.log"
  [[ $(grep -c "has Gloo's gradients on shardwise" "$1.log") == 2 ]] || fail "$1 did not train"
}

"$root/scripts/snapshot.sh" source

echo "== From a wheel, with conda-forge's torch"
python -m pip wheel --no-build-isolation --no-deps --wheel-dir wheels ./source
python -m venv --system-site-packages with-conda
with-conda/bin/pip install --no-index wheels/*.whl
trains with-conda

echo "== That wheel beside pip's oldest torch"
python -m venv with-pip
with-pip/bin/pip install 'torch==2.10.*' numpy scikit-build-core
with-pip/bin/pip install --no-index wheels/*.whl
! (trains with-pip) 2>other.log || fail "a wheel for another torch was loaded"
grep -E 'built for torch 2\.[0-9]+.*, but this is torch 2\.10' other.log >/dev/null ||
  fail "the versions are not named in: $(<other.log)"

echo "== From a git URL, with that torch and the system's compiler"
with-pip/bin/pip uninstall --yes shardwise
start=$SECONDS
env -u CC -u CXX -u LDFLAGS -u CMAKE_GENERATOR -u CMAKE_PREFIX_PATH -u CONDA_PREFIX \
  PATH="$work/with-pip/bin:/usr/bin:/bin" pip install --no-build-isolation "git+file://$work/source"
echo "It took $((SECONDS - start)) s."
trains with-pip
RES_OPTIONS=attempts:0 with-pip/bin/python "$root/tests/python/collectives_test.py"
echo "The install check passed."
