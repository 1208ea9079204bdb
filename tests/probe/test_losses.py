"""`loss` is what a plain torch job trains on, with no key to set."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import distprobe
from distprobe.format.attempts import read_ranks
from distprobe.format.folder import open_folder
from tests.probe.jobs import Block, Toy, attach, batch, shards, summary
from tests.ranks import run_ranks


def losses(run_dir):
    rows = summary(run_dir).values()
    return {(row["step"], row["name"]): row["mean"] for row in rows if row["kind"] == "logged"}


def source(run_dir, rank=0):
    return read_ranks(open_folder(run_dir), 0)[rank].loss_source


def sgd(*modules):
    return torch.optim.SGD([p for module in modules for p in module.parameters()], lr=0.01)


def backward(loss):
    loss.backward()
    return loss.item()


class Scored(Toy):
    def forward(self, x):
        score = super().forward(x)
        return {"loss": score.square().mean(), "score": score}


@pytest.mark.parametrize("given", [False, True])
def test_a_returned_loss_that_is_not_trained_on_is_no_loss_and_its_reference_is_sound(
    tmp_path, given
):
    policy, expected = Scored(), {}
    reference = copy.deepcopy(policy).eval()
    with attach({"": policy, "ref": reference} if given else None, None, tmp_path, "health"):
        optimizer = torch.optim.AdamW(policy.parameters())
        for step in range(8):
            with torch.no_grad():
                baseline = reference(batch(step))["score"]
            gain = policy(batch(step))["score"] - baseline
            optimizer.zero_grad()
            expected[step, "loss"] = backward(-nn.functional.logsigmoid(gain).mean())
            optimizer.step()
    assert (losses(tmp_path), source(tmp_path)) == (expected, "backward")
    assert [finding.rule for finding in distprobe.open_run(tmp_path).diagnose().findings] == []


def test_a_steps_loss_is_the_sum_of_its_backward_passes_with_a_row_for_each(tmp_path):
    model = Toy()
    optimizer = sgd(model)
    with attach(model, optimizer, tmp_path, "grads"):
        parts = [backward(model(batch(micro)).square().mean() / 3) for micro in range(3)]
        optimizer.step()
    assert losses(tmp_path) == {(0, "loss"): pytest.approx(sum(parts))}
    rows = shards(tmp_path, name="loss")
    assert [row["mean"] for row in rows] == pytest.approx([3 * part for part in parts])


@pytest.mark.parametrize("clear", ["optimizer", "model", "inputs"])
def test_a_backward_pass_that_only_makes_an_adversarial_example_is_no_loss(tmp_path, clear):
    model, expected = Toy(), {}
    optimizer = sgd(model)
    with attach(model, optimizer, tmp_path, "grads"):
        for step in range(3):
            x = batch(step).requires_grad_()
            model(x).sum().backward(inputs=[x] if clear == "inputs" else None)
            if clear != "inputs":
                (model if clear == "model" else optimizer).zero_grad(set_to_none=False)
            expected[step, "loss"] = backward(model(x + x.grad.sign()).square().mean())
            optimizer.step()
    assert losses(tmp_path) == expected


@pytest.mark.parametrize("order", ["by turns", "both first"])
@pytest.mark.parametrize("how", ["one module", "two modules", "generator alone"])
def test_a_gans_two_losses_stay_apart(tmp_path, how, order):
    parts = {"generator": nn.Linear(5, 5), "critic": Toy()}
    generator, critic = parts.values()
    given = {"one module": nn.ModuleDict(parts), "two modules": parts}.get(how, generator)
    optimizers, expected = [sgd(critic), sgd(generator)], {}
    with attach(given, None if given is generator else optimizers, tmp_path, "grads"):
        for step in range(3):
            fake = generator(batch(step))
            if order == "both first":
                own = backward(-critic(fake).mean())
            critic.zero_grad()
            judged = backward(critic(fake.detach()).mean()) + backward(-critic(batch(9)).mean())
            optimizers[0].step()
            if order == "by turns":
                own = backward(-critic(fake).mean())
            optimizers[1].step()
            optimizers[1].zero_grad()
            expected |= {(step, "critic.loss"): judged, (step, "generator.loss"): own}
    if given is generator:
        expected = {(step, "loss"): expected[step, "generator.loss"] for step in range(3)}
    assert losses(tmp_path) == pytest.approx(expected, abs=1e-6)


def test_one_loss_that_two_optimizers_share_is_one_loss(tmp_path):
    model, expected = Toy(), {}
    optimizers = [sgd(model.layers), sgd(model.stem, model.head)]
    with attach(model, optimizers, tmp_path, "grads"):
        for step in range(2):
            # Reentrant checkpointing hides the blocks' parameters from the loss's graph.
            hidden = checkpoint(model.layers[0], model.stem(batch(step)), use_reentrant=True)
            expected[step, "loss"] = backward(model.head(hidden).square().mean())
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert losses(tmp_path) == expected


def test_lbfgs_has_the_loss_that_its_step_returns(tmp_path):
    model = Toy()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        return backward(model(batch(0)).square().mean())

    with attach(model, optimizer, tmp_path, "grads"):
        expected = {(step, "loss"): optimizer.step(closure) for step in range(2)}
    assert losses(tmp_path) == expected


def test_a_loss_whose_scaled_value_overflows_is_still_read(tmp_path):
    model, scaler = Toy(), torch.amp.GradScaler("cpu", init_scale=2.0**127)
    optimizer = sgd(model)
    with attach(model, optimizer, tmp_path, "grads"):
        loss = model(batch(0)).square().sum() + 4
        scaler.scale(loss).backward()
        scaler.step(optimizer)
    assert losses(tmp_path) == {(0, "loss"): loss.item()}


def test_the_jobs_own_log_replaces_the_found_loss_even_if_it_starts_late(tmp_path):
    model = Toy()
    optimizer = sgd(model)
    with attach(model, optimizer, tmp_path, "grads") as probe:
        for step in range(6):
            model(batch(step)).sum().backward()
            optimizer.step()
            if step % 3 == 2:
                probe.log("loss", step + 0.5)
    assert (losses(tmp_path), source(tmp_path)) == ({(2, "loss"): 2.5, (5, "loss"): 5.5}, "log")


def logged_on_rank_0(run_dir):
    model = DistributedDataParallel(Toy())
    optimizer = sgd(model)
    with attach(model, optimizer, run_dir, "grads") as probe:
        model(batch(0, dist.get_rank())).sum().backward()
        optimizer.step()
        if dist.get_rank() == 0:
            probe.log("loss", 1.5)
    return 1.5


def summed_by_fsdp(run_dir):
    """Each rank divides by all the ranks' samples, and FSDP sums the gradients."""
    model = fully_shard(Toy())
    model.set_gradient_divide_factor(1.0)
    model.set_force_sum_reduction_for_comms(True)
    optimizer = sgd(model)
    with attach(model, optimizer, run_dir, "grads"):
        (model(batch(0, dist.get_rank())).square().sum() / 64).backward()
        optimizer.step()
    return Toy()(torch.cat([batch(0, 0), batch(0, 1)])).square().mean().item()


def pipelined(run_dir, reduction):
    torch.manual_seed(0)
    blocks, x, rank = nn.Sequential(Block(), Block()), torch.randn(8, 6), dist.get_rank()
    criterion = nn.MSELoss(reduction=reduction)
    expected = criterion(blocks(x), x).item()
    stage = pipelining.PipelineStage(blocks[rank], rank, 2, torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(stage, 4, criterion, scale_grads=reduction == "mean")
    optimizer = sgd(blocks[rank])
    with attach(blocks[rank], optimizer, run_dir, "grads"):
        schedule.step(x) if rank == 0 else schedule.step(target=x)
        optimizer.step()
    return expected


JOBS = {
    "rank 0": logged_on_rank_0,
    "summed": summed_by_fsdp,
    "pipeline mean": lambda run_dir: pipelined(run_dir, "mean"),
    "pipeline sum": lambda run_dir: pipelined(run_dir, "sum"),
}


def all_jobs(root):
    return {name: job(root / name) for name, job in JOBS.items()}


def test_the_loss_over_several_ranks_is_that_of_the_whole_batch(tmp_path):
    for name, expected in run_ranks(all_jobs, 2, tmp_path)[0].items():
        assert losses(tmp_path / name) == {(0, "loss"): pytest.approx(expected, rel=1e-5)}, name
    assert source(tmp_path / "pipeline sum", rank=1) == "pipelining"


def test_an_optimizer_for_each_parameter_that_steps_inside_backward_is_one_loss(tmp_path):
    with attach(None, None, tmp_path, "grads"):
        model = Toy()
        optimizers = {p: torch.optim.SGD([p], lr=0.01) for p in model.parameters()}
        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(
                lambda p: (optimizers[p].step(), optimizers[p].zero_grad())[1]
            )
        expected = {(n, "loss"): backward(model(batch(n)).square().mean()) for n in range(3)}
    assert losses(tmp_path) == expected
    assert [row["step"] for row in shards(tmp_path, name="head.bias")] == [0, 1, 2]
