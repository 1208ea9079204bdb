"""Random sequences of ordinary operations, on a bare model and on a probed one.

The results, the errors and the freed objects must be the same, and the rows must be those of the
live tensors.
"""

import copy
import gc
import io
import os
import random
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

from tests.probe.jobs import Block, Toy, assert_describes, attach, batch, shards

pytestmark = pytest.mark.filterwarnings("ignore")


@contextmanager
def swapping(enabled):
    torch.__future__.set_swap_module_params_on_conversion(enabled)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


class Job:
    """Each `do_` method is an operation, and returns whatever it makes that can be compared."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.model = Toy(seed)
        self.made = []
        # The gradients that a hook of the job's own was given, and its parameter.
        self.calls = self.hooked = None
        self.do_new_optimizer()

    def input(self):
        return batch(self.random.randrange(100)).to(self.model.head.bias.dtype)

    def linear(self):
        return getattr(self.random.choice(self.model.layers), self.random.choice(["up", "down"]))

    def watch(self, thing):
        self.made.append(weakref.ref(thing))
        return thing

    def train(self):
        """One step. Returns the tensors that its rows must describe."""
        named = dict(self.model.named_parameters())
        truth = {("param", name): p.detach().clone() for name, p in named.items()}
        handles = [
            layer.register_forward_hook(
                lambda _, __, y, n=n: truth.update({("activation", f"layers.{n}"): y.detach()})
            )
            for n, layer in enumerate(self.model.layers)
        ]
        self.model.zero_grad()
        loss = self.model(self.input()).float().square().mean()
        loss.backward()
        for handle in handles:
            handle.remove()
        truth["logged", "loss"] = loss.detach()
        for name, parameter in named.items():
            if parameter.requires_grad:
                for kind in ("grad", "unclipped_grad", "local_grad"):
                    truth[kind, name] = parameter.grad.clone()
        if self.hooked is self.model.head.bias:
            # Swapping a hooked parameter ends all hooks on it, with or without a probe.
            truth["local_grad", "head.bias"] = self.calls.pop() if self.calls else None
        self.optimizer.step()
        return {key: tensor for key, tensor in truth.items() if tensor is not None}

    def do_new_optimizer(self):
        self.optimizer = self.watch(torch.optim.SGD(self.model.parameters(), 0.01))

    def do_cast(self):
        with swapping(self.random.random() < 0.5):
            self.model.to(self.random.choice([torch.float32, torch.float64, torch.bfloat16]))

    def do_copy(self):
        return self.evaluate(self.watch(copy.deepcopy(self.model)))

    def do_save_and_load(self):
        torch.save(self.model.state_dict(), saved := io.BytesIO())
        saved.seek(0)
        assign = self.random.random() < 0.3
        with swapping(self.random.random() < 0.5):
            self.model.load_state_dict(torch.load(saved), assign=assign)
        if assign:
            self.do_new_optimizer()

    def do_pickle(self):
        torch.save(self.model, saved := io.BytesIO())
        saved.seek(0)
        return self.evaluate(self.watch(torch.load(saved, weights_only=False)))

    def do_freeze(self):
        self.linear().requires_grad_(self.random.random() < 0.4)

    def do_prune(self):
        prune.l1_unstructured(linear := self.linear(), "weight", 0.3)
        if self.random.random() < 0.5:
            prune.remove(linear, "weight")

    def do_parametrize(self):
        if not hasattr(linear := self.linear(), "parametrizations"):
            parametrizations.weight_norm(linear)
        self.do_new_optimizer()

    def do_replace_a_block(self):
        block = Block(self.random.choice([4, 20])).to(self.model.head.bias.dtype)
        self.watch(self.model.layers[0])
        self.model.layers[0] = block
        self.optimizer.param_groups[0]["params"] = list(self.model.parameters())

    def evaluate(self, model):
        self.model.eval()
        with self.random.choice([torch.no_grad, torch.inference_mode])():
            output = model(self.input())
        self.model.train()
        return output

    def do_evaluate(self):
        return self.evaluate(self.model)

    def do_script(self):
        with torch.no_grad():
            return torch.jit.script(self.model.layers[1])(torch.ones(6).to(self.model.head.bias))

    def do_trace(self):
        return torch.fx.symbolic_trace(self.model).code

    def do_quantise(self):
        """In place, on a part that is then put back."""
        block = self.model.layers[1]
        parts = block.up, block.down
        try:
            quantization.quantize_dynamic(block, {nn.Linear}, inplace=True)
            with torch.no_grad():
                return block(torch.ones(1, 6))
        finally:
            block.up, block.down = parts
            block.train()

    def do_hook_a_parameter(self):
        """A hook of the job's own, which must run or not run as it would without us."""
        if self.calls is None:
            self.calls = []
            self.model.head.bias.register_hook(partial(self.calls.insert, 0))
            self.hooked = self.model.head.bias

    def do_fork(self):
        if (child := os.fork()) == 0:
            try:
                self.model.stem(self.input())
            finally:
                os._exit(0)
        return os.waitpid(child, 0)[1]


OPERATIONS = [name for name in vars(Job) if name.startswith("do_")]


def comparable(value):
    return value.detach().double().tolist() if isinstance(value, torch.Tensor) else value


def play(seed, run_dir=None, given=True):
    """Returns what happened, and the live tensors of each step."""
    probes = ["params", "grads", "unclipped_grads", "local_grads", "activations"]
    script = attach(None, None, run_dir, probes) if run_dir and not given else None
    if not (run_dir and given):
        # The collection below then need not look through the libraries.
        gc.freeze()
    job, history, truths = Job(seed), [], []
    with script or (attach(job.model, None, run_dir, probes) if run_dir else nullcontext()):
        truths.append(job.train())
        for name in job.random.choices(OPERATIONS, k=10):
            try:
                history.append((name, comparable(getattr(job, name)())))
            except Exception as error:
                history.append((name, type(error)))
            if job.random.random() < 0.7:
                truths.append(job.train())
                history.append({key: comparable(value) for key, value in truths[-1].items()})
        job.watch(job.model)
        job.model = job.optimizer = None
        gc.collect()
        gc.unfreeze()
        history.append([reference() is None for reference in job.made])
    return history, truths


@pytest.mark.parametrize("seed", range(int(os.environ.get("DISTPROBE_SEEDS", 24))))
def test_a_probed_model_behaves_as_a_bare_one_and_its_rows_are_the_live_tensors(tmp_path, seed):
    expected, truths = play(seed)
    assert play(seed, tmp_path, given=seed % 2 == 0)[0] == expected
    rows = [*shards(tmp_path), *shards(tmp_path, kind="logged")]
    wanted = {(step, *key): t for step, truth in enumerate(truths) for key, t in truth.items()}
    assert sorted((row["step"], row["kind"], row["name"]) for row in rows) == sorted(wanted)
    for row in rows:
        assert_describes(row, wanted[row["step"], row["kind"], row["name"]])


@pytest.mark.parametrize("given", [False, True])
def test_a_scripted_model_has_rows_for_its_parameters_and_says_why_it_has_no_others(
    tmp_path, given
):
    model = torch.jit.script(Toy())
    with (
        pytest.warns(UserWarning, match="TorchScript modules take no hooks"),
        attach(model if given else None, None, tmp_path, "health"),
    ):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        (loss := model(batch(0)).sum()).backward()
        optimizer.step()
    for kind in ("grad", "local_grad"):
        assert_describes(*shards(tmp_path, kind=kind, name="head.weight"), model.head.weight.grad)
    assert_describes(*shards(tmp_path, name="loss"), loss)


def test_a_model_with_4_bit_floats_can_be_probed(tmp_path):
    model = Toy()
    codes = torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    model.packed = nn.Parameter(codes, requires_grad=False)
    with attach(model, None, tmp_path, "grads") as probe:
        model(batch(0)).sum().backward()
        probe.step()
    assert_describes(*shards(tmp_path, name="head.weight"), model.head.weight.grad)
