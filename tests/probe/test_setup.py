"""The setup probe names planted faults, spares their twins, and leaves training as it was."""

import gc
import json
from contextlib import closing
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import distprobe
from distprobe.analysis.diagnose.context import RuleContext
from distprobe.analysis.diagnose.rules import RULES
from distprobe.analysis.diagnose.training.data import EMPTY_BATCH
from distprobe.probe import torch_private
from distprobe.probe.patching import patched_names
from harness.faults import setup
from tests.ranks import run_ranks

# The rules read the rows of tensors for these jobs. The others need only the inputs.
NEEDS_ROWS = {
    setup.clipped_while_scaled,
    setup.never_unscaled,
    setup.rate_mistyped,
    setup.layerwise_decay,
    setup.norm_left_empty,
    setup.policy_with_dropout,
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Each `attach` scans the heap, and need not look through the libraries."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def nothing_compiled():
    """Module calls are watched only in a job that has compiled nothing, as earlier tests have."""
    if torch_private.has_compiled():
        torch.compiler.reset()


def train(job, folder, probes=("setup", "inputs")):
    torch.manual_seed(0)
    with distprobe.attach(probes=list(probes), run_dir=folder, on_error="raise", merge=False):
        return job()


def probes_for(job):
    rows = ["params", "grads", "unclipped_grads", "updates"] if job in NEEDS_ROWS else ["inputs"]
    return ["setup", *rows]


def found(folder):
    """Only the rules about the set-up, which is far quicker than all of them."""
    rules = [rule for rule in RULES if ".setup." in rule.find.__module__] + [EMPTY_BATCH]
    with closing(RuleContext(distprobe.open_run(folder)._reader)) as context:
        findings = [(rule.name, f) for rule in rules for f in rule.find(context, rule.limits)]
        assert all(context.run.sql(finding.query).num_columns for _, finding in findings)
    return findings


def facts(folder, kind):
    record = json.loads((folder / "attempts/0000/rank-00000.json").read_text())
    return [fact for fact in record["setup"] if fact["fact"] == kind]


@pytest.mark.parametrize("job", setup.FAULTS)
def test_a_fault_is_named_at_its_step_and_its_twin_is_spared(job, tmp_path):
    rule, says, step = setup.FAULTS[job]
    probes = probes_for(job)
    train(lambda: job(True), tmp_path / "bad", probes)
    train(lambda: job(False), tmp_path / "good", probes)
    ((name, finding),) = found(tmp_path / "bad")
    assert (name, finding.step, finding.ranks or (0,)) == (rule, step, (0,))
    assert says in finding.message
    assert found(tmp_path / "good") == []


@pytest.mark.parametrize("job", setup.SOUND)
def test_a_method_that_resembles_a_fault_is_left_alone(job, tmp_path):
    train(job, tmp_path, probes_for(job))
    assert found(tmp_path) == []


def test_weights_and_random_numbers_are_the_same_with_the_probe(tmp_path):
    def job():
        models = (setup.end_masked(False), setup.left_in_eval(False), setup.loader_restarted(False))
        models += (setup.recomputed_with_new_masks(True), setup.auxiliary_loss_forgotten(False))
        models += (setup.autocast_around_the_loop(True), setup.entropy_of_the_wrong_mean(False))
        return [*(weight for model in models for weight in model.parameters()), torch.rand(1)]

    torch.manual_seed(0)
    alone = job()
    assert all(map(torch.equal, alone, train(job, tmp_path)))


def test_a_checkpointed_loss_is_not_computed_once_more(tmp_path):
    calls = []

    def counted(model, batch):
        calls.append(1)
        return setup.classify(model, batch)

    def loss(model):
        return checkpoint(counted, model, setup.points(), use_reentrant=False)

    train(lambda: setup.fit(setup.mlp(), loss, steps=2), tmp_path)
    assert len(calls) == 4
    assert [fact["loss"] for fact in facts(tmp_path, "term")][:2] == ["NllLoss", "LogSoftmax"]


def test_the_counts_of_labels_are_those_of_the_batches(tmp_path):
    counts = []

    def labels(ids, mask):
        counts.append(int(mask[:, 1:].sum()))
        return setup.next_tokens(ids, mask)

    train(lambda: setup.language(labels), tmp_path)
    assert [fact["0.counted"] for fact in facts(tmp_path, "update")] == counts[:8]


def test_module_calls_are_watched_on_two_steps_and_no_others(tmp_path):
    watched = []

    def loss(model):
        value = setup.classify(model)
        hooked = bool(torch.nn.modules.module._global_forward_hooks)
        watched.append((hooked, any(name.endswith("Function.apply") for name in patched_names())))
        return value

    train(lambda: setup.fit(setup.mlp(), loss, steps=5), tmp_path)
    assert watched == [(step in (1, 2),) * 2 for step in range(5)]


def test_a_model_that_is_compiled_during_a_watched_step_is_compiled_once(tmp_path):
    graphs, steps, model = [], iter(range(5)), setup.mlp()
    rest = torch.compile(lambda x: model[4](x), backend=lambda g, _: graphs.append(g) or g)

    def loss(model):
        x, y = setup.points()
        x = model[:4](x)
        return torch.nn.functional.cross_entropy(rest(x) if next(steps) else model[4](x), y)

    train(lambda: setup.fit(model, loss, steps=5), tmp_path, ["setup"])
    assert len(graphs) == 1


def patched_after_a_step(folder):
    seen = []
    job = partial(setup.fit, setup.mlp(), after=lambda _: seen.extend(patched_names()), steps=1)
    train(job, folder, ["grads"])
    return seen


def test_without_the_probe_its_patches_go_with_the_first_step(tmp_path):
    # In a process of its own, since they stay once anything has been compiled.
    (seen,) = run_ranks(patched_after_a_step, 1, tmp_path, process_group=False)
    assert "torch.autograd.backward" in seen
    assert "DataLoader.__iter__" not in seen
    assert facts(tmp_path, "update") == []


@pytest.mark.parametrize("probe", ["setup", "grads"])
def test_code_that_clips_is_compiled_once(probe, tmp_path):
    torch.compiler.reset()
    graphs, model = [], setup.mlp()

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def clip():
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    def job():
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            setup.classify(model).backward()
            clip()
            optimizer.step()

    train(job, tmp_path, [probe])
    assert len(graphs) == 1
