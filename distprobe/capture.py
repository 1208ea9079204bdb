"""Run a job with probes attached: a built-in workload, or your own script.

torchrun --nproc_per_node=8 -m distprobe.capture +probe=grads
torchrun ... -m distprobe.capture +probe=[grads,activations] parallel=fsdp steps=0-:10
torchrun ... -m distprobe.capture +probe=health run_dir=runs/a -- train.py --lr 3e-4
torchrun ... -m distprobe.capture +probe=grads -- -m my_package.train
python -m distprobe.capture workload=eval model=hf model.path=DIR data.path=val.jsonl
"""

import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import distprobe
from distprobe.cli.config.compose import compose_config
from distprobe.cli.config.overrides import split_script
from distprobe.cli.config.sections import build
from distprobe.cli.entrypoint import refuse, run_entrypoint
from distprobe.cli.probe_request import attach_keys, make_request
from distprobe.cli.run_claim import claimed_run, pinned
from distprobe.format.errors import ConfigError
from distprobe.format.selection import PRESETS
from distprobe.workload.config import JobConfig
from distprobe.workload.script import check_command, run_script

# Takes the run folder, `attach` and the world, and returns an exit status if it has one.
Workload = Callable[..., int | None]


def _attach_keys(config: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `attach`, checked: the probes, and the keys of `AttachConfig`."""
    from distprobe.probe.settings import parse_settings

    keys = attach_keys(config)
    return keys | {"list_names": parse_settings(**keys).keys.list_names}


def _recorded(config: dict[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
    """The workload's keys. `attach` records its own, as it resolved them."""
    return {key: value for key, value in config.items() if key not in (*keys, "probe")}


def _capture_script(config: dict[str, Any], command: Sequence[str]) -> int:
    check_command(command)
    keys = attach_keys(config)
    defaults = compose_config("capture")
    if unused := [key for key, value in _recorded(config, keys).items() if value != defaults[key]]:
        raise ConfigError(
            f"{unused[0]} is for the built-in workloads, and a script would not see it; "
            "put the script's own arguments after its name"
        )
    request = make_request(keys, {"script": list(command)})
    from distprobe.probe.process import probed_script

    with ExitStack() as stack:
        if request.keys["list_names"]:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            request = replace(request, keys=request.keys | {"run_dir": scratch})
        stack.enter_context(probed_script(request))
        run_script(command)
    return 0


def _workload(config: dict[str, Any], job: JobConfig, keys: dict[str, Any]) -> Workload:
    """The chosen workload, checked as far as it can be before the ranks meet."""
    probes = keys["probes"] or {"grads": None}
    if job.workload == "ops":
        from distprobe.workload.jobs.ops import OpsConfig, run_ops

        ops = build(OpsConfig, config["ops"], "ops")
        # It prints its own verdict, from the reference probe's rows.
        keys.update(probes={"reference": None, **probes}, merge=False)
        return lambda folder, attach, world: run_ops(ops, attach, world)
    data = replace(job.data, path=pinned(job.data.path))
    job = replace(job, checkpoint=pinned(job.checkpoint), data=data)
    if job.workload == "eval":
        from distprobe.workload.jobs.evaluate import run_eval

        if any(name.endswith("grads") or name in PRESETS for name in probes):
            job = replace(job, eval=replace(job.eval, backward=True))
        return partial(run_eval, job)
    from distprobe.workload.jobs.train import check_train, run_train

    check_train(job)
    return partial(run_train, job)


def _capture_workload(config: dict[str, Any]) -> int:
    job, keys = build(JobConfig, config), _attach_keys(config)
    workload = _workload(config, job, keys)
    from distprobe.workload.world import choose_device, joined_world

    def attach(model: Any, optimizer: Any = None, start_step: int = 0) -> "distprobe.Probe":
        if keys["list_names"]:
            # The first rank is about to exit, and remove the tokens that the others may be reading.
            world.gather(None)
        own: dict[str, Any] = {"start_step": start_step} if keys["start_step"] == "auto" else {}
        return distprobe.attach(model, optimizer, **keys | own, config=_recorded(config, keys))

    with (
        joined_world(choose_device(job.device)) as world,
        claimed_run(keys["run_dir"], world, keep=not keys["list_names"]) as folder,
    ):
        keys["run_dir"] = folder.root
        return workload(folder, attach, world) or 0


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments, command = split_script(sys.argv[1:] if argv is None else argv)
    except ConfigError as error:
        return refuse(error)
    job = partial(_capture_script, command=command) if command else _capture_workload
    return run_entrypoint("capture", __doc__, job, arguments, runs_script=bool(command))


if __name__ == "__main__":
    sys.exit(main())
