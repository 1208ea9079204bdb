"""Local gradients wait for each other, and are still read as backward made them."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from harness.cuda_stand_in import StandIn
from tests.probe.jobs import Toy, assert_describes, attach, batch, shards
from tests.ranks import run_ranks

# The first step reads each gradient at once, so the later ones are the test.
STEPS = 3


def true_gradients(number, rank=0):
    twin = Toy()
    twin(batch(number, rank)).square().mean().backward()
    return {name: p.grad for name, p in twin.named_parameters()}


def run(model, run_dir, rank=0, passes=1, before=lambda step: None, **keys):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with attach(model, optimizer, run_dir, "local_grads", **keys):
        for step in range(STEPS):
            before(step)
            for call in range(passes):
                model(batch(passes * step + call, rank)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def assert_true(run_dir, passes=1, ranks=1):
    rows = shards(run_dir, kind="local_grad")
    assert len(rows) == STEPS * passes * ranks * len(true_gradients(0))
    for row in rows:
        expected = true_gradients(passes * row["step"] + row["call"], row["rank"])
        assert_describes(row, expected[row["name"]])


def scale_all(model):
    """Like a collective, a write to `.data` leaves the version counter as it was."""
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.mul_(3)


@pytest.mark.parametrize("hook", ["gradient", "accumulated", "node", "module"])
def test_one_hook_may_change_the_gradients_of_all_parameters_on_some_steps(tmp_path, hook):
    model = Toy()
    parameter = model.layers[0].up.weight
    node = get_gradient_edge(parameter).node
    register = {
        "gradient": parameter.register_hook,
        "accumulated": parameter.register_post_accumulate_grad_hook,
        "node": node.register_hook,
        "module": model.layers[0].register_full_backward_hook,
    }
    steps = []
    register[hook](lambda *_: scale_all(model) if steps[-1] else None)
    run(model, tmp_path, before=steps.append)
    assert_true(tmp_path)


@pytest.mark.parametrize("device_catches_up", [0, 1, STEPS])
def test_the_first_step_shows_a_change_from_anywhere_else(tmp_path, device_catches_up):
    def ran(module, args, output):
        output.register_hook(lambda _: scale_all(model))

    model = Toy()
    model.layers[0].register_forward_hook(ran)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with StandIn() as gpu, attach(model, optimizer, tmp_path, "local_grads"):
        for step in range(STEPS):
            if step == device_catches_up:
                gpu.keep_up()
            model(batch(step, 0)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        gpu.keep_up()
    assert not gpu.violations, gpu.violations[0]
    assert_true(tmp_path)


def test_such_a_hook_may_come_once_gradients_are_waiting(tmp_path):
    def before(step):
        if step == STEPS - 1:
            model.layers[0].up.weight.register_post_accumulate_grad_hook(lambda _: scale_all(model))

    run(model := Toy(), tmp_path, before=before)
    assert_true(tmp_path)


def test_a_weight_may_begin_to_get_two_gradients_in_a_pass(tmp_path):
    torch.manual_seed(0)
    model = nn.ModuleDict({"shared": nn.Linear(5, 5, bias=False), "head": nn.Linear(5, 1)})
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.0), batch(0).requires_grad_()
    with attach(model, optimizer, tmp_path, "local_grads"):
        for uses in (1, 1, 2):
            y = x
            for _ in range(uses):
                y = checkpoint(model["shared"], y, use_reentrant=True)
            model["head"](y).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    first, second = (model["shared"].weight.detach().clone().requires_grad_() for _ in range(2))
    model["head"](x @ first.T @ second.T).square().mean().backward()
    rows = shards(tmp_path, step=2, name="shared.weight")
    norms = [second.grad.norm().item(), first.grad.norm().item()]
    assert [row["l2"] for row in rows] == pytest.approx(norms, rel=1e-6)


class Doubled(torch.autograd.Function):
    """Notes where each gradient that it makes lies."""

    @staticmethod
    def forward(ctx, weight, addresses):
        ctx.addresses = addresses
        return 2 * weight

    @staticmethod
    def backward(ctx, gradient):
        ctx.addresses.append((result := 2 * gradient).data_ptr())
        return result, None


@pytest.mark.parametrize(("budget", "launches"), [(10**6, 1), (1000, 4), (0, 12)])
def test_gradients_share_launches_within_the_budget_and_none_is_copied(tmp_path, budget, launches):
    model = nn.ParameterList(torch.ones(100) for _ in range(12))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with StandIn() as gpu, attach(model, optimizer, tmp_path, "local_grads", device_budget=budget):
        gpu.keep_up()
        for _ in range(STEPS):
            optimizer.zero_grad()
            made = []
            loss = sum((n * Doubled.apply(weight, made)).sum() for n, weight in enumerate(model))
            before = gpu.n_launches
            loss.backward()
            found = gpu.n_launches - before
            optimizer.step()
    assert not gpu.violations, gpu.violations[0]
    # Two gradients of 400 bytes may wait in 1000, and the third is read with them.
    assert found == launches
    assert sorted(made) == sorted(weight.grad.data_ptr() for weight in model)
    means = {row["name"]: row["mean"] for row in shards(tmp_path, step=STEPS - 1)}
    assert means == {str(n): 2 * n for n in range(12)}


def reduced_during_backward(model):
    def reduce(_):
        for parameter in model.head.parameters():
            dist.all_reduce(parameter.grad)

    def ran(module, args, output):
        output.register_hook(reduce)

    model.layers[0].register_forward_hook(ran)
    return model


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "bucket views": lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True),
    "fsdp2": sharded,
    "by hand": reduced_during_backward,
}


def on_two_ranks(root):
    for name, wrap in WRAPPERS.items():
        run(wrap(Toy()), root / name, dist.get_rank(), passes=2)


def test_they_are_each_ranks_own_however_the_job_reduces_them(tmp_path):
    run_ranks(on_two_ranks, 2, tmp_path)
    for name in WRAPPERS:
        assert_true(tmp_path / name, passes=2, ranks=2)
