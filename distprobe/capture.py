"""Run a job with probes attached: a built-in workload, or your own script.

torchrun --nproc_per_node=8 -m distprobe.capture +probe=grads
torchrun ... -m distprobe.capture +probe=[grads,activations] parallel=fsdp steps=0-:10
torchrun ... -m distprobe.capture +probe=health run_dir=runs/a -- train.py --lr 3e-4
torchrun ... -m distprobe.capture +probe=grads -- -m my_package.train
python -m distprobe.capture workload=eval model=hf model.path=DIR data.path=val.jsonl
"""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import distprobe
from distprobe.cli.compose import CONF, compose_config
from distprobe.cli.config_files import read_yaml
from distprobe.cli.entrypoint import refuse, run_entrypoint
from distprobe.cli.overrides import split_script
from distprobe.cli.sections import build
from distprobe.format.errors import ConfigError
from distprobe.workload.config import JobConfig
from distprobe.workload.script import check_command, run_script


def _attach_keys(config: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `attach`, checked: the probes, and every key in conf/attach.yaml."""
    from distprobe.probe.settings import parse_settings

    keys = {key: config[key] for key in read_yaml(CONF / "attach.yaml")}
    keys["probes"] = config["probe"]
    return keys | {"list_names": parse_settings(**keys).list_names}


@contextmanager
def _run_dir(keys: dict[str, Any]) -> Iterator[Any]:
    """The user's `run_dir`, except that listing names leaves no run behind."""
    if not keys["list_names"]:
        yield keys["run_dir"]
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield scratch


def _recorded(config: dict[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
    """The workload's keys. `attach` records its own, as it resolved them."""
    return {key: value for key, value in config.items() if key not in (*keys, "probe")}


def _capture_script(config: dict[str, Any], command: Sequence[str]) -> int:
    check_command(command)
    keys = _attach_keys(config)
    defaults = compose_config("capture")
    if unused := [key for key, value in _recorded(config, keys).items() if value != defaults[key]]:
        raise ConfigError(
            f"{unused[0]} is for the built-in workloads, and a script would not see it; "
            "put the script's own arguments after its name"
        )
    with _run_dir(keys) as run_dir:
        keys["run_dir"] = run_dir
        with distprobe.attach(None, **keys, config={"script": list(command)}):
            run_script(command)
    return 0


def _eval_probes(job: JobConfig, keys: dict[str, Any]) -> JobConfig:
    """Gradients need a backward pass: the default probes do without, and chosen ones ask for it."""
    probes = keys["probes"]
    if job.eval.backward:
        return job
    if sorted(probes) == ["activations", "grads"]:
        keys["probes"] = {"activations": probes["activations"]}
        return job
    backward = any(name.endswith("grads") or name in ("health", "all") for name in probes)
    return replace(job, eval=replace(job.eval, backward=backward))


def _pinned(path: Path | None) -> Path | None:
    """`runs/latest/...` as it is now, before this job's own folder becomes the latest."""
    return path.resolve() if path and "latest" in path.parts else path


def _capture_workload(config: dict[str, Any]) -> int:
    job, keys = build(JobConfig, config), _attach_keys(config)
    from distprobe.probe.rendezvous import join_run
    from distprobe.workload.world import choose_device, joined_world, world_size

    if job.workload == "eval":
        from distprobe.workload.evaluate import run_eval as run

        job = _eval_probes(job, keys)
    else:
        from distprobe.workload.train import check_train
        from distprobe.workload.train import run_train as run

        check_train(job, world_size())
    data = replace(job.data, path=_pinned(job.data.path))
    job = replace(job, checkpoint=_pinned(job.checkpoint), data=data)

    def attach(model: Any, optimizer: Any = None, start_step: int = 0) -> "distprobe.Probe":
        own = {"start_step": start_step} if keys["start_step"] == "auto" else {}
        return distprobe.attach(model, optimizer, **keys | own, config=_recorded(config, keys))

    with joined_world(choose_device(job.device)) as world, _run_dir(keys) as run_dir:
        folder = join_run(run_dir)
        keys["run_dir"] = folder.root
        run(job, folder, attach, world)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments, command = split_script(sys.argv[1:] if argv is None else argv)
    except ConfigError as error:
        return refuse(error)
    job = partial(_capture_script, command=command) if command else _capture_workload
    return run_entrypoint("capture", __doc__, job, arguments, runs_script=bool(command))


if __name__ == "__main__":
    sys.exit(main())
