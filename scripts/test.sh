#!/usr/bin/env bash
# Set everything up and run the tests. Further arguments go to pytest.
#
#   scripts/test.sh            # everything
#   scripts/test.sh --quick    # the fast tests of every package; tests/conftest.py says which
#   scripts/test.sh tests/analysis/diagnose/test_jobs.py -k bit_flip    # one planted fault
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh test
scripts/setup_stacks.sh
export PATH="$PWD/.venv/bin:$PATH" OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"
# The tests start hundreds of processes, and each would compile the package again.
unset PYTHONDONTWRITEBYTECODE
# The tests of one file share their multi-rank jobs, so a file stays on one worker.
exec pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
