"""How sure `no_gradient` is that a weight was meant to learn."""

import pytest
import torch
from torch import nn

import distprobe

pytestmark = pytest.mark.slow


class Block(nn.Linear):
    def __init__(self, detached):
        super().__init__(4, 4)
        self.detached = detached
        self.segment = nn.Parameter(torch.ones(4))

    def forward(self, x, segments=None):
        y = super().forward(x if segments is None else x + segments * self.segment)
        return x + (y.detach() if self.detached else y)


@pytest.mark.parametrize(("detached", "severity"), [(False, "warning"), (True, "error")])
def test_a_weight_for_an_optional_input_is_no_error_but_a_detached_block_is(
    detached, severity, tmp_path
):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), Block(detached), nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with distprobe.attach(model, optimizer, ["grads", "activations"], run_dir=tmp_path):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
    found = distprobe.open_run(tmp_path).diagnose().findings
    assert [(f.rule, f.severity, f.name[:2]) for f in found] == [("no_gradient", severity, "1.")]
