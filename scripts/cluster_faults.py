"""Runs the cluster faults of harness/cluster_faults.py, with as many kills as are asked for.

python scripts/cluster_faults.py --kills 50
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness.cluster_faults import DISKS, SIGNALS, bad_disk, kills, signalled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(kills(Path(scratch), args.kills, args.seed), flush=True)
        for case in SIGNALS:
            print(signalled(Path(scratch), case), flush=True)
        for case in DISKS:
            print(bad_disk(Path(scratch), case), flush=True)


if __name__ == "__main__":
    main()
