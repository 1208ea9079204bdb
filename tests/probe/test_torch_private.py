"""The private torch names that the probe leans on still mean what it takes them to mean.

Those of FSDP, pipelines and DTensor are held to real ranks in test_layouts and test_groups.
"""

import inspect
import re
from pathlib import Path

import torch
from torch.distributed.checkpoint import state_dict
from torch.distributed.pipelining import PipelineStage, stage
from torch.utils.checkpoint import checkpoint

import distprobe
from distprobe.probe import torch_private


def test_no_other_module_names_anything_private_of_torch():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]")
    files = Path(distprobe.__file__).parent.rglob("*.py")
    # Checkpoint readers name torch's functions in text, to recognise them in a pickle.
    code = {path.name: re.sub(r'"[^"\n]*"', "", path.read_text()) for path in files}
    assert [name for name, text in code.items() if private.search(text)] == ["torch_private.py"]


def test_recomputation_and_reentrant_forwards_can_be_told_from_evaluation():
    seen = []

    def function(x):
        seen.append((torch_private.in_backward(), torch_private.in_autograd_function()))
        return x * 2

    x = torch.ones(1, requires_grad=True)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            function(x)
    checkpoint(function, x, use_reentrant=True).backward()
    assert seen == [(False, False), (False, False), (False, True), (True, False)]


def test_after_backward_runs_later_than_callbacks_queued_after_it():
    order, x = [], torch.ones(1, requires_grad=True)

    def hook(_):
        torch_private.after_backward(lambda: order.append("ours"))
        torch.autograd.Variable._execution_engine.queue_callback(lambda: order.append("reduction"))

    x.register_hook(hook)
    x.sum().backward()
    assert order == ["reduction", "ours"]


def test_the_functions_that_are_recognised_by_name_exist():
    assert hasattr(state_dict, "_init_optim_state")
    assert re.search(
        r"def (_shape_inference|_forward_metadata_inference)\(", inspect.getsource(stage)
    )
    assert issubclass(PipelineStage, torch_private.pipeline_stage_class())


def test_the_scaler_shows_its_scale_and_whether_it_has_unscaled():
    weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu", init_scale=8)
    optimizer = torch.optim.SGD([weight], lr=1)
    scaler.scale(weight.sum()).backward()
    assert torch_private.current_scale(scaler).item() == 8
    assert not torch_private.has_unscaled(scaler, optimizer)
    scaler.unscale_(optimizer)
    assert torch_private.has_unscaled(scaler, optimizer)
