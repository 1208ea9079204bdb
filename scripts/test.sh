#!/usr/bin/env bash
# Set everything up and run the tests. Further arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh test
export PATH="$PWD/.venv/bin:$PATH" OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"
# The tests of one file share their multi-rank jobs, so a file stays on one worker.
exec pytest -q --numprocesses 2 --dist loadfile "$@"
