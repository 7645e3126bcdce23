#!/usr/bin/env bash
# on_hosts.sh FOLDER HOSTS COMMAND...: runs one rank with the /dev/shm of its host, which is a folder
# in FOLDER. HOSTS has a digit for each rank, such as 0101. It needs root.
set -euo pipefail
memory=$1/${2:RANK:1}
export SHARDWISE_TEST_HOSTS=$2
shift 2
mkdir -p "$memory"
# shellcheck disable=SC2016
exec unshare --mount sh -c 'mount --bind "$0" /dev/shm && exec "$@"' "$memory" "$@"
