#!/usr/bin/env bash
# snapshot.sh FOLDER: makes a git repository there, whose one commit is the working tree.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

git init --quiet --initial-branch=main "$1"
git -C "$root" ls-files -z --cached --others --exclude-standard | tar -C "$root" --null -T - -c | tar -x -C "$1"
git -C "$1" add --all
git -C "$1" -c user.name=check -c user.email=check@localhost commit --quiet --message "The working tree"
