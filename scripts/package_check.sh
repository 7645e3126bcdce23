#!/usr/bin/env bash
# package_check.sh ARCHIVE: builds and trains the starter project as a user would, from the archive,
# and the last release's examples. It configures the starter from a git URL, and under ./run stress
# builds and trains that too. ./run package-check calls it.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
archive=$1
# Always the same path, so that ccache can reuse what an earlier check compiled.
work=$root/build/package-check
rm -rf "$work" && mkdir -p "$work"
trap 'rm -rf "$work"' EXIT
cd "$work"
export RES_OPTIONS=attempts:0

fail() { echo "package check: $*" >&2 && exit 1; }

# trains BUILD_FOLDER: on two ranks, and its loss must fall.
trains() {
  cmake --build "$1" --parallel "$(nproc)" --target run | tee "$1.log"
  grep -q 'verify: ok' "$1.log" || fail "$1 was not verified"
  awk '/ step / { last = $NF; if (!first) first = last } END { exit !(last < first / 2) }' "$1.log" ||
    fail "$1 did not learn"
}

# searches_only_what_it_needs FILE: each folder in its RUNPATH has a library that it links.
searches_only_what_it_needs() {
  local folders folder needed
  mapfile -t needed < <(objdump -p "$1" | awk '$1 == "NEEDED" { print $2 }')
  IFS=: read -ra folders < <(objdump -p "$1" | sed -n 's/^ *R\(UN\)\?PATH *//p')
  for folder in "${folders[@]}"; do
    # Beside the file itself, a user may put the libraries that it needs.
    [[ $folder == \$ORIGIN* ]] || printf '%s\n' "${needed[@]}" | grep -qxFf <(ls "$folder") ||
      fail "$1 searches '$folder', which has nothing that it needs"
  done
}

# refused TEXT CMAKE_ARGS...: configuring the starter must fail, and say TEXT.
refused() {
  local text=$1
  shift
  rm -rf refused
  ! cmake -S starter -B refused "$@" >refused.log 2>&1 || fail "it configured with $*"
  tr -s ' \n' ' ' <refused.log | grep -qF "$text" || fail "no '$text' in: $(<refused.log)"
}

echo "== From the archive, in a folder that it was not built for"
mkdir "moved package"
tar -xf "$archive" -C "moved package" --strip-components=1
package="-DCMAKE_PREFIX_PATH=$work/moved package"
cp -r "moved package/share/shardwise/starter" starter
! grep -rE '#include <(gloo|nlohmann|CLI|yaml|nccl)' "moved package/include" || fail "a private header shows"
ldd "moved package/bin/shardwise" | grep -F "moved package/bin/../lib" >/dev/null ||
  fail "the command does not use the library beside it"
searches_only_what_it_needs "moved package/bin/shardwise"
searches_only_what_it_needs "moved package"/lib*/libshardwise.so
cmake -S starter -B from-archive "$package" --log-level=ERROR
trains from-archive

echo "== The manual's program for published models"
searches_only_what_it_needs "moved package"/lib*/libshardwise_models.so
mkdir story
# first_block LANGUAGE: the page's first block of code in that language.
first_block() { sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/{//!p;/^\`\`\`\$/q}" "$root/docs/reference/models-library.md"; }
first_block cpp >story/main.cpp
first_block cmake >story/CMakeLists.txt
cmake -S story -B story/build "$package" --log-level=ERROR
cmake --build story/build &
python - <<'END'
from transformers import LlamaConfig, LlamaForCausalLM
sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
LlamaForCausalLM(LlamaConfig(**sizes, eos_token_id=None)).save_pretrained("story/model")
END
wait $!
"moved package/bin/shardwise" run -n 2 -- story/build/story story/model | tee story.log
grep -qE 'new tokens:( [0-9]+){20}$' story.log || fail "the manual's program did not generate"

echo "== The examples and layouts of release afeb3c9"
"$root/tests/release/check.sh" "$work/moved package" release

echo "== A missing or another LibTorch, and a missing yaml-cpp"
refused "needs LibTorch" "$package" -DCMAKE_DISABLE_FIND_PACKAGE_Torch=ON
mkdir other-torch
echo 'add_library(torch INTERFACE IMPORTED)' >other-torch/TorchConfig.cmake
echo 'set(PACKAGE_VERSION 2.0.1)' >other-torch/TorchConfigVersion.cmake
refused "other-torch has 2.0.1" "$package" -DTorch_DIR="$work/other-torch"
sed -i 's/libyaml-cpp\.so/libyaml-absent.so/g' "moved package"/lib*/cmake/shardwise/shardwise-config.cmake
refused "Install yaml-cpp" "$package"

echo "== From a git URL"
"$root/scripts/snapshot.sh" source
# Unoptimised and in a few large files, which is the quickest way through LibTorch's headers.
cmake -S starter -B from-git -DSHARDWISE_GIT="file://$work/source" --log-level=ERROR \
  -DCMAKE_BUILD_TYPE=None -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=40 \
  -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
! grep -E '"file": .*shardwise-(src|build)/(tests|examples|bench)/' from-git/compile_commands.json ||
  fail "the subproject builds tests or examples"
grep '"command": .*CMakeFiles/train.dir' from-git/compile_commands.json >train.command
! grep -E -- ' -(Wall|Wextra|Werror|fPIC|O[0-3]) ' train.command || fail "our flags reach the parent"
[[ -z ${SHARDWISE_STRESS:-} ]] || trains from-git  # this builds the whole library again
echo "The package check passed."
