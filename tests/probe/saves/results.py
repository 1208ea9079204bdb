"""What the merge and the rules say of a run's saves."""

from pathlib import Path

from distprobe import open_run
from distprobe.cli import main


def merged(root):
    return main(["merge", str(root / "run")]), open_run(root / "run")


def verdicts(run, root):
    """For each checkpoint, its weights' distinct `matches_live`, `model` and `weights_step`."""
    found = {}
    for row in run.checkpoints(is_weight=True).to_pylist():
        verdict = row["matches_live"], row["model"], row["weights_step"]
        found.setdefault(str(Path(row["checkpoint"]).relative_to(root)), set()).add(verdict)
    return found


def findings(run):
    return [f for f in run.diagnose().findings if f.kind == "saved_param"]
