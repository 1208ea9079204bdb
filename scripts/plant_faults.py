"""Plants each fault in a real four-rank job, runs healthy jobs too, and scores `diagnose`.

    python scripts/plant_faults.py [--keep FOLDER] [--hangs] [JOB ...]

Exits 1 if a fault is not the first finding, a healthy job has an error, or healthy jobs have a
warning each on average.
"""

import argparse
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import distprobe
from distprobe.cli.output import print_table
from distprobe.format.ranges import format_numbers
from harness.faults import stalls
from harness.faults.scoring import JOBS, capture, misses


def score(names, root):
    """Print the scoreboard of the runs under `root`, and return whether it passes."""
    lines, planted, healthy, warnings = [], [], [], 0
    for name in names:
        diagnosis = distprobe.open_run(root / name).diagnose()
        wrong = misses(JOBS[name], diagnosis)
        (planted if JOBS[name].expected else healthy).append(not wrong)
        if not JOBS[name].expected:
            warnings += sum(each.severity == "warning" for each in diagnosis.findings)
        cells = ["-", "", "", "", ""]
        for first in diagnosis.findings[:1]:
            others = ", ".join(each.rule for each in diagnosis.findings[1:])
            place = [str(first.step), format_numbers(first.ranks), first.name or ""]
            cells = [f"{first.severity} {first.rule}", *place, others]
        lines.append([name, *cells, "; ".join(wrong) or "ok"])
    print_table(["job", "first finding", "step", "ranks", "tensor", "also", "score"], lines)
    print(f"\nfaults named first, with step, ranks and tensor: {sum(planted)} of {len(planted)}")
    print(f"healthy jobs with no error: {sum(healthy)} of {len(healthy)}; warnings: {warnings}")
    return all(planted + healthy) and warnings < max(1, len(healthy))


def score_hangs(globs, root):
    """Diagnose each hang while it lasts, and once its ranks have been killed."""
    jobs = [(name, layout) for name in stalls.EXPECTED for layout in ("ddp", "fsdp")]
    jobs += [(name, "ddp") for name in stalls.PAUSES]
    jobs = [job for job in jobs if any(fnmatchcase("-".join(job), glob) for glob in globs)]
    lines, passed = [], 0
    for job, live in stalls.capture(jobs, root).items():
        wrong = stalls.misses(job[0], live)
        if job[0] in stalls.EXPECTED:
            wrong += stalls.misses(job[0], stalls.diagnose(root / "-".join(job)))
        passed += not wrong
        lines.append(["-".join(job), "; ".join(wrong) or "ok"])
    print_table(["job", "score"], lines)
    print(f"\nright, while the job hung and afterwards: {passed} of {len(jobs)}")
    return passed == len(jobs) > 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=["*"], help="globs on the jobs' names")
    parser.add_argument("--keep", type=Path, help="keep the runs here, and reuse those it holds")
    parser.add_argument("--probe", default="health", help="the preset to capture with")
    parser.add_argument("--hangs", action="store_true", help="run the jobs that hang instead")
    args = parser.parse_args()
    if args.hangs:
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(tempfile.mkdtemp(dir=args.keep or scratch)).resolve()
            return 0 if score_hangs(args.jobs, root) else 1
    names = [name for name in JOBS if any(fnmatchcase(name, glob) for glob in args.jobs)]
    if not names:
        parser.error(f"no job matches; choose from {', '.join(JOBS)}")
    with tempfile.TemporaryDirectory() as scratch:
        root = (args.keep or Path(scratch)).resolve()
        capture([name for name in names if not (root / name).exists()], root, probes=args.probe)
        return 0 if score(names, root) else 1


if __name__ == "__main__":
    sys.exit(main())
