#!/usr/bin/env bash
# lint.sh BUILD_FOLDER [--fix]: every format and lint check. ./run lint calls it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
build=$1

files() { git ls-files -z --cached --others --exclude-standard -- "$@"; }

if [[ ${2:-} == --fix ]]; then
  files '*.h' '*.cpp' '*.cu' | xargs -0 clang-format -i
  ruff format --quiet
fi

files '*.h' '*.cpp' '*.cu' | xargs -0 clang-format --dry-run --Werror
files run .ci/run '*.sh' | xargs -0 shellcheck --external-sources
ruff format --check --quiet
ruff check --quiet
files '*.py' ':!tests' | xargs -0 mypy --no-error-summary
python scripts/check_includes.py .
python scripts/tidy_batches.py "$build"
echo "Lint passed."
