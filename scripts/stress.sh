#!/usr/bin/env bash
# stress.sh BUILD_FOLDER [PART...]: the checks that are too slow for CI. ./run stress calls it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
build=$1
shift
[[ $# -gt 0 ]] || set -- suites package python neon faults sanitizers

for part in "$@"; do
  case $part in
    suites)
      cmake --build "$build" --parallel "$(nproc)"
      ctest --test-dir "$build" --build-config slow --label-regex '^slow$' --output-on-failure \
        --no-tests=error --parallel "$((2 * $(nproc)))"
      ;;
    package) SHARDWISE_STRESS=1 ./run --cpu package-check ;;
    python)
      cmake --build "$build" --parallel "$(nproc)" --target python_package
      PYTHONPATH=$build/python/site RES_OPTIONS=attempts:0 python tests/python/torch_suite.py
      scripts/python_install_check.sh
      ;;
    neon) scripts/neon_check.sh ;;
    faults)
      cmake --build "$build" --parallel "$(nproc)"
      # The fault rounds allow two seconds for an error, so nothing but other rounds runs beside them.
      export SHARDWISE_STRESS=1
      suites=(ctest --test-dir "$build" --build-config slow --verbose --no-tests=error --label-regex stress)
      "${suites[@]}" --tests-regex '^transport.faults' --parallel 4
      "${suites[@]}" --exclude-regex '^transport.faults' --parallel "$(nproc)"
      unset SHARDWISE_STRESS
      (cd "$build/tests" && ../bin/fuzz_parsers -max_total_time=90 -verbosity=0 -print_final_stats=1 \
        corpus "$OLDPWD/tests/safetensors/seeds")
      ;;
    sanitizers)
      cmake --preset sanitize --log-level=NOTICE
      cmake --build --preset sanitize --parallel "$(nproc)"
      ctest --preset sanitize
      ;;
    *) echo "There is no part '$part'; give suites, package, python, neon, faults or sanitizers." >&2 && exit 2 ;;
  esac
done
echo "The stress checks passed."
