"""The preflight, operators and samples probes on a device, where backward has its own thread."""

import json
import warnings

import pytest
import torch
import torch.nn.functional as F

import distprobe
from harness.faults import flow
from tests.stats.oracle import DEVICE

needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="set DISTPROBE_TEST_DEVICE=cuda")
pytestmark = needs_gpu


def train(folder, probes, ahead=0, around_steps=lambda: None):
    """Three steps with dropout under autocast. Returns the weights, and each sample's loss."""
    torch.manual_seed(0)
    allowed = flow.causal(flow.tokens(6, 10), ahead).to(DEVICE)
    places = torch.arange(10, device=DEVICE)
    model = flow.Transformer(lambda _: allowed, place=lambda _: places).to(DEVICE)
    batches, losses = [flow.tokens().to(DEVICE) for _ in range(3)], []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    probe = folder and distprobe.attach(model, optimizer, probes, run_dir=folder, on_error="raise")
    for ids in batches:
        with torch.autocast(DEVICE, torch.bfloat16):
            logits = model(ids[:, :-1]).float()
        F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(F.cross_entropy(logits.detach().mT, ids[:, 1:], reduction="none").mean(1))
        around_steps()
    if probe:
        probe.close()
    return model.state_dict(), torch.stack(losses)


@pytest.mark.parametrize("ahead", [0, 1])
def test_preflight_finds_the_leak_and_restores_the_generators(ahead, tmp_path):
    plain, probed = train(None, None, ahead), train(tmp_path, "preflight", ahead)
    torch.testing.assert_close(probed, plain, rtol=0, atol=0)
    diagnosis = distprobe.open_run(tmp_path).diagnose()
    found = [(each.rule, each.name) for each in diagnosis.findings]
    assert found == [("future_leak", "attention")] * ahead, diagnosis.notes


def test_a_backward_operator_has_the_module_and_line_of_its_forward(tmp_path):
    plain, probed = train(None, None), train(tmp_path, "operators")
    torch.testing.assert_close(probed, plain, rtol=0, atol=0)
    query = "SELECT detail FROM shards WHERE name = 'head' AND slot LIKE 'grad.mm.%'"
    details = list(map(json.loads, distprobe.open_run(tmp_path).sql(query)["detail"].to_pylist()))
    assert [(d["backward_of"], "flow.py" in d["source"]) for d in details] == [
        ("torch.addmm", True)
    ] * 2


def test_samples_have_their_losses_and_make_the_host_wait_for_nothing(tmp_path):
    modes = iter(["warn", "warn", "default"])

    def watch():
        if DEVICE != "cpu":
            torch.cuda.set_sync_debug_mode(next(modes))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _, losses = train(tmp_path, "samples", around_steps=watch)
    assert [f"{w.filename}:{w.lineno}" for w in caught if "called a synch" in str(w.message)] == []
    query = "SELECT sample_losses FROM shards WHERE kind = 'sample' ORDER BY step"
    rows = distprobe.open_run(tmp_path).sql(query)["sample_losses"].to_pylist()
    torch.testing.assert_close(torch.tensor(rows), losses.cpu())
