#!/usr/bin/env bash
# Make .venv and install distprobe in it, with the extras named in $1 (such as "test,lint").
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".${1:+[$1]}"
