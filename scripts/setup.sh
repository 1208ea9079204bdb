#!/usr/bin/env bash
# Make .venv and install distprobe in it, with the extras named in $1 (such as "test,lint").
# pip runs only if pyproject.toml or constraints.txt has changed, or an extra is new.
set -euo pipefail
cd "$(dirname "$0")/.."

# The stamp has a line for the inputs of the last install, and then one for each extra installed.
# The checkout's path is an input, since an editable install points at it.
stamp=.venv/installed
inputs="$(sha256sum pyproject.toml constraints.txt | tr '\n' ' ')$PWD"
IFS=, read -ra extras <<<"${1:-}"

stamped() {
    for line in "$@"; do
        grep -qsxF -- "$line" "$stamp" || return 1
    done
}

if [ ! -x .venv/bin/python ]; then
    rm -f "$stamp"
    "${PYTHON:-python3}" -m venv .venv
fi
stamped "$inputs" "${extras[@]}" && exit
stamped "$inputs" || rm -f "$stamp"
.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".${1:+[$1]}"
printf '%s\n' "$inputs" "${extras[@]}" >>"$stamp"
