#!/usr/bin/env bash
# Checks Shardwise on a GPU machine that has no network, in stages that resume. Run `./run gpu-pack`
# elsewhere first, and bring .gpu-pack/. See --help, and docs/contributing/gpu-check.md.
set -euo pipefail
scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
PYTHONPATH=$scripts${PYTHONPATH:+:$PYTHONPATH} exec python3 -m gpu_check "$@"
