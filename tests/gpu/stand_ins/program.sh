#!/usr/bin/env bash
# Stands in for every program that scripts/gpu_check.sh starts, except ctest. It notes its name and
# arguments in $CALLS, and fails or hangs if they contain $FAIL or $HANG.
set -eu
call="${0##*/} $*"
echo "$call" >>"$CALLS"
echo "output of $call"
[[ $call != *"${FAIL:-no call}"* ]] || exit 1
if [[ $call == *"${HANG:-no call}"* ]]; then
  echo $$ >"$CALLS.new"
  mv "$CALLS.new" "$CALLS.hangs"
  exec sleep 600
fi
