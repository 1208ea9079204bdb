"""Runs the corpus's jobs, many to one group of forked ranks, and measures what the faults change.

The jobs know nothing of distprobe. It is attached around them without a model, as `distprobe run`
attaches it.
"""

import contextlib
import gc
import importlib
import inspect
import random
import warnings

import torch

import distprobe
from harness.corpus.case import CASES, HEALTHY
from harness.corpus.state import pretrained
from harness.ranks import run_ranks

FAMILIES = "data labels objective modes flow optimizer state precision parallel".split()  # noqa: SIM905
for _module in [*FAMILIES, "healthy_methods", "healthy_optimizers", "healthy_pretrained"]:
    importlib.import_module(f"harness.corpus.{_module}")

# The third that was kept from the rules' writers. The draw changes if a case is added.
SEALED = frozenset(random.Random(20261226).sample(sorted(CASES), len(CASES) // 3))
PROBES = ("health", "preflight")
TWIN = "-twin"
# A fault must move the result by this share of its norm. Rounding moves it by about 1e-7.
LEAST_CHANGE = 1e-5


def _job(name):
    """The record of the job `name`, and the arguments to train it with."""
    if name in HEALTHY:
        return HEALTHY[name], ()
    return CASES[name.removesuffix(TWIN)], (not name.endswith(TWIN),)


def _capture(name, root, probes):
    gc.collect()
    if root is None:
        return contextlib.nullcontext()
    return distprobe.attach(probes=list(probes), run_dir=root / name, merge=False)


def _train(name, root, probes):
    job, arguments = _job(name)
    torch.manual_seed(0)
    if inspect.isgeneratorfunction(job.train):
        # A job that is restarted yields at the end of each of its two attempts.
        attempts = job.train(*arguments)
        for _ in range(2):
            with _capture(name, root, probes):
                result = next(attempts)
    else:
        with _capture(name, root, probes):
            result = job.train(*arguments)
    if name in HEALTHY:
        return torch.zeros(0)
    if isinstance(result, torch.nn.Module):
        result = torch.cat([each.flatten().double() for each in result.state_dict().values()])
    return result.detach().double().flatten()


def _train_all(names, root, probes):
    warnings.simplefilter("ignore")
    results = []
    for name in names:
        try:
            results.append(_train(name, root, probes))
        except Exception as error:
            raise RuntimeError(f"the job {name} failed") from error
    return results


def _prepare():
    from transformers import LlamaForCausalLM  # noqa: F401

    torch.manual_seed(0)
    pretrained()
    # Each `attach` scans the heap, and need not look through the libraries.
    gc.freeze()


def run(names, root=None, probes=PROBES):
    """Train the jobs `names`, and return their results in order, joined over the ranks.

    With `root`, each job is captured into the folder of its name there.
    """
    results = [None] * len(names)
    for size in (1, 2):
        places = [i for i, name in enumerate(names) if _job(name)[0].world_size == size]
        if places:
            arguments = ([names[i] for i in places], root, probes)
            options = {"process_group": size > 1, "prepare": _prepare, "timeout": 1800}
            by_rank = run_ranks(_train_all, size, *arguments, **options)
            for i, *pieces in zip(places, *by_rank, strict=True):
                results[i] = torch.cat(pieces)
    return results


def change(faulty, twin):
    """How far a fault moved the result, as a share of the twin's norm. Infinite for a NaN."""
    return float(((faulty - twin).norm() / twin.norm()).nan_to_num(torch.inf, torch.inf))


def prove(names):
    """Map each case to the change that its fault makes, and to that between two runs of its
    twin."""
    results = run([name + suffix for name in names for suffix in ("", TWIN, TWIN)])
    triples = zip(results[::3], results[1::3], results[2::3], strict=True)
    return {
        name: (change(faulty, twin), change(again, twin))
        for name, (faulty, twin, again) in zip(names, triples, strict=True)
    }


def findings(root, name):
    diagnosis = distprobe.open_run(root / name).diagnose()
    if diagnosis.failed:
        raise RuntimeError(f"in {name}, a rule failed: {diagnosis.failed}")
    return diagnosis.findings
