#!/usr/bin/env bash
# Check distprobe on one GPU, with no network, and print a table to paste into a report.
# It uses the Python on PATH, which needs pytest, pytest-xdist, pytest-timeout, hypothesis and
# transformers beside distprobe. See scripts/gpu_check.py --help.
set -euo pipefail
cd "$(dirname "$0")/.."
exec "${PYTHON:-python3}" scripts/gpu_check.py "$@"
