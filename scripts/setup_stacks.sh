#!/usr/bin/env bash
# Install the libraries of tests/stacks.txt into .venv/stacks, where only their own tests look.
# pip runs only if that list has changed. Run scripts/setup.sh first.
set -euo pipefail
cd "$(dirname "$0")/.."

folder=.venv/stacks
cmp -s tests/stacks.txt "$folder/installed" && exit
rm -rf "$folder"
.venv/bin/python -m pip install --quiet --no-deps --target "$folder" --requirement tests/stacks.txt
cp tests/stacks.txt "$folder/installed"
