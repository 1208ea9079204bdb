"""The preflight probe names planted leaks, spares their twins, and leaves training as it was."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import distprobe
from distprobe.analysis.diagnose.context import RuleContext
from distprobe.analysis.diagnose.rules import RULES
from harness.faults import flow
from tests.ranks import run_ranks


def train(job, bad, folder, steps=1, autocast=False, **keys):
    torch.manual_seed(0)
    model, loss = job(bad)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    probe = folder and distprobe.attach(
        model, optimizer, "preflight", run_dir=folder, on_error="raise", merge=False, **keys
    )
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            value = loss(model)
        value.backward()
        optimizer.step()
    if probe:
        probe.close()
    return model


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """Every job is a step of one run, since to open a run takes far longer than to make it."""
    folder, steps = tmp_path_factory.mktemp("jobs"), {}
    jobs = [(job, bad) for job in flow.FAULTS for bad in (True, False)]
    for step, (job, bad) in enumerate(jobs + [(job, False) for job in flow.HEALTHY]):
        train(job, bad, folder, start_step=step)
        steps[job, bad] = step
    context = RuleContext(distprobe.open_run(folder)._reader)
    rows = context.rows("flow/results")
    rules = [rule for rule in RULES if rule.needs == ("preflight",)]

    def of(job, bad):
        context.rows = lambda _: [row for row in rows if row["step"] == steps[job, bad]]
        assert context.rows("flow/results")
        return [
            (rule.name, each.name) for rule in rules for each in rule.find(context, rule.limits)
        ]

    return of


@pytest.mark.parametrize("job", flow.FAULTS)
def test_a_leak_is_named_with_its_module_and_its_twin_is_spared(job, found):
    assert found(job, True) == [flow.FAULTS[job]]
    assert found(job, False) == []


@pytest.mark.parametrize("job", flow.HEALTHY)
def test_coupling_that_is_meant_is_left_alone(job, found):
    assert found(job, False) == []


class Stateful(nn.Module):
    """Draws from every generator, and keeps a buffer, a cache and a count."""

    def __init__(self):
        super().__init__()
        self.norm, self.own = nn.BatchNorm1d(10), torch.Generator().manual_seed(1)
        self.cache, self.calls = [], 0

    def forward(self, x):
        self.calls += 1
        self.cache.append(x.detach().mean())
        drawn = random.random() + np.random.rand() + torch.rand((), generator=self.own)
        return self.norm(x.mul_(drawn + self.calls)) + sum(self.cache)


@pytest.mark.parametrize("autocast", [False, True])
def test_training_keeps_every_bit(autocast, tmp_path):
    def job(_):
        random.seed(0)
        np.random.seed(0)
        return flow.Transformer(flow.causal, after=Stateful()), flow.next_token

    plain, probed = (train(job, False, folder, 3, autocast) for folder in (None, tmp_path))
    torch.testing.assert_close(probed.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert probed.after.calls == 3
    rows = distprobe.open_run(tmp_path).sql("SELECT slot FROM shards WHERE detail LIKE '%change%'")
    assert {"samples", "future"} <= set(rows["slot"].to_pylist())


class Gathering(nn.Module):
    def forward(self, x):
        dist.all_reduce(total := x.detach().sum())
        return x + total


def gather_on_two_ranks(folder):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(flow.Transformer(flow.causal, after=Gathering()))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with distprobe.attach(model, optimizer, "preflight", run_dir=folder, ranks=0):
        for _ in range(2):
            flow.classify(model(flow.tokens())[:, 0]).backward()
            optimizer.step()
    return model.module.head.weight.tolist()


def test_a_forward_that_communicates_is_skipped_before_it_does_and_says_so(tmp_path):
    first, second = run_ranks(gather_on_two_ranks, 2, tmp_path)
    assert first == second
    note = "preflight skipped model on rank 0: its forward communicates with other ranks"
    assert note in distprobe.open_run(tmp_path).diagnose().notes


@pytest.mark.slow
@pytest.mark.parametrize("called_before", [False, True])
def test_a_model_that_collects_outputs_with_hooks_is_checked(called_before, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 24}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}

    def loss(model):
        return model(input_ids=(ids := flow.tokens()), labels=ids, output_router_logits=True).loss

    def job(_):
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))
        if called_before:
            loss(model)
        return model, loss

    plain, probed = (train(job, False, folder, 2) for folder in (None, tmp_path))
    torch.testing.assert_close(probed.state_dict(), plain.state_dict(), rtol=0, atol=0)
    query = "SELECT slot, detail ->> 'leaks' AS leaks FROM shards WHERE kind = 'preflight'"
    rows = distprobe.open_run(tmp_path).sql(query).to_pylist()
    assert {"slot": "future", "leaks": "false"} in rows
