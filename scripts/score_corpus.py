"""Runs faults from public bug reports, their healthy twins and healthy jobs, and scores `diagnose`.

    python scripts/score_corpus.py [--keep FOLDER] [--ranks N] [--prove] [JOB ...]

A JOB is a glob on a job's name, a family, `open`, `sealed` or `healthy`. Exits 1 if a fault that
was judged to be named no longer is, if a twin or a healthy job has an error, or if over one in ten
has a warning.
"""

import argparse
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness.corpus import scoring
from harness.corpus.case import CASES, HEALTHY


def describe(finding):
    place = f"step {finding.step}, ranks {list(finding.ranks)}, {finding.name}"
    return f"{finding.severity} {finding.rule} ({place}): {finding.message}"


def score_faults(names, root):
    """Print each fault's first finding, and return whether all that were named still are."""
    hits = []
    for name in names:
        case, found = CASES[name], scoring.findings(root, name)
        wrong = case.misses(found)
        print(f"MISS {name}: {'; '.join(wrong)}" if wrong else f"hit  {name}")
        if wrong:
            print(f"       cause: {case.cause}")
        else:
            hits.append(name)
        if found:
            print(f"       first: {describe(found[0])}")
    print(f"faults named first: {len(hits)} of {len(names)}\n")
    return all(name in hits for name in names if CASES[name].rule)


def score_healthy(title, names, root):
    """Print every accusation, and return whether there are few enough."""
    accused = {"error": set(), "warning": set()}
    for name in names:
        for finding in scoring.findings(root, name):
            accused[finding.severity].add(name)
            print(f"ACCUSED {name}: {describe(finding)}")
    errors, warnings = len(accused["error"]), len(accused["warning"])
    print(f"{title}: {len(names)}, of which {errors} have an error and {warnings} a warning\n")
    return not errors and warnings <= len(names) / 10


def prove(names):
    proven = True
    for name, (change, noise) in scoring.prove(names).items():
        fine = change > scoring.LEAST_CHANGE and noise == 0
        proven &= fine
        print(
            f"{name:32} fault {change:8.1e}  twin again {noise:8.1e}  {'' if fine else 'UNPROVEN'}"
        )
    return proven


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=["*"], help="globs on names, or families")
    parser.add_argument("--keep", type=Path, help="keep the runs here, and reuse those it holds")
    parser.add_argument("--probes", default=",".join(scoring.PROBES), help="what to capture with")
    parser.add_argument(
        "--prove", action="store_true", help="only show that each fault changes what is trained"
    )
    parser.add_argument("--ranks", type=int, choices=(1, 2), help="only jobs of so many ranks")
    args = parser.parse_args()

    def chosen(job, *labels):
        return args.ranks in (None, job.world_size) and any(
            fnmatchcase(label, glob) for label in labels for glob in args.jobs
        )

    part = {name: "sealed" if name in scoring.SEALED else "open" for name in CASES}
    faults = [name for name, case in CASES.items() if chosen(case, name, case.family, part[name])]
    healthy = [name for name, job in HEALTHY.items() if chosen(job, name, "healthy")]
    if not faults + healthy:
        parser.error(f"no job matches; choose from {', '.join([*CASES, *HEALTHY])}")
    if args.prove:
        return 0 if prove(faults) else 1
    twins = [name + scoring.TWIN for name in faults]
    with tempfile.TemporaryDirectory() as scratch:
        root = (args.keep or Path(scratch)).resolve()
        missing = [name for name in faults + twins + healthy if not (root / name).exists()]
        scoring.run(missing, root, args.probes.split(","))
        passed = []
        if faults:
            passed += [score_faults(faults, root), score_healthy("twins", twins, root)]
        if healthy:
            passed.append(score_healthy("healthy jobs", healthy, root))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
