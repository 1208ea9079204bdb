"""The tools that bench_job.py times: how each is installed, switched on and read back."""

import argparse
import csv
import functools
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import venv
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple


class Job(NamedTuple):
    model: Any
    optimizer: Any
    # Wraps a callback so that its time counts as the tool's.
    timed: Callable[[Callable], Callable]


class Running(NamedTuple):
    # How many gradients the tool's own output has, to show that it did the work.
    recorded: Callable[[], int] = lambda: 0
    after_update: Callable[[], object] = lambda: None
    stop: Callable[[], object] = lambda: None


class Tool(NamedTuple):
    label: str
    start: Callable[[Job], Running]
    requirement: str | None = None
    # How many times a step it reads each gradient.
    passes: int = 1


def _distprobe(job: Job, **keys: Any) -> Running:
    import distprobe

    def recorded() -> int:
        query = "SELECT count(DISTINCT name) FROM shards WHERE kind = 'grad' AND numel > 0"
        wrote = any(Path("run").rglob("*.parquet"))
        return distprobe.open_run("run").sql(query)[0][0].as_py() if wrote else 0

    keys |= {"run_dir": "run", "merge": False, "on_error": "raise"}
    return Running(recorded, stop=distprobe.attach(job.model, job.optimizer, **keys).close)


def _config(content: dict) -> str:
    path = Path("config.json").resolve()
    path.write_text(json.dumps(content))
    # msprobe refuses a config that others could write to.
    path.chmod(0o600)
    return str(path)


def _names_in(pattern: str, column: str) -> int:
    lines = next(Path().rglob(pattern)).read_text(encoding="utf-8-sig").splitlines()
    return len({row[column] for row in csv.DictReader(lines)})


def _nvdlfw_inspect(job: Job) -> Running:
    import nvdlfw_inspect.api as api

    feature = {"enabled": True, "tensors": ["gradient"], "freq": 1}
    feature["stats"] = ["min", "max", "mean", "l2_norm"]
    section = {"enabled": True, "layers": {"layer_name_regex_pattern": ".*"}}
    config = _config({"all": section | {"LogTensorStats": feature}})
    api.initialize(config, default_logging_enabled=True)
    weights = list(job.model.named_parameters())

    # It has no hooks for a plain model: the job hands it each tensor.
    def after_update() -> None:
        for name, weight in weights:
            api.log_tensor_stats(
                name, tensor=weight.grad, tensor_name="gradient", skip_reduction=True
            )
        api.step()

    def recorded() -> int:
        log = next(Path("nvdlfw_inspect_statistics_logs").iterdir()).read_text()
        return len(set(re.findall(r"(\S+)_gradient_l2_norm", log)))

    return Running(recorded, after_update, api.end_debug)


def _msprobe_monitor(job: Job) -> Running:
    from msprobe.pytorch import TrainerMon
    from msprobe.pytorch.monitor import module_hook

    # It hooks autograd nodes, whose `register_hook` cannot be replaced, each with a `partial`.
    module_hook.partial = lambda *args, **kwargs: job.timed(functools.partial(*args, **kwargs))
    config = {"targets": {}, "wg_distribution": True, "format": "csv"}
    config["ops"] = ["min", "max", "mean", "norm"]
    monitor = TrainerMon(_config(config), params_have_main_grad=False)
    monitor.set_monitor(job.model, job.optimizer)
    return Running(functools.partial(_names_in, "grad_reduced_*.csv", "name"))


def _msprobe_l2(job: Job) -> Running:
    from msprobe.pytorch import PrecisionDebugger

    task = {"grad_level": "L2", "param_list": [], "bounds": [-1, 0, 1]}
    config = {"task": "grad_probe", "dump_path": str(Path("dump").resolve()), "grad_probe": task}
    PrecisionDebugger(_config(config | {"rank": [], "step": []})).monitor(job.model)
    return Running(functools.partial(_names_in, "grad_summary_*.csv", "param_name"))


def _wandb(job: Job) -> Running:
    # Nothing is sent, and nothing is read from or left in the user's own wandb folders.
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    for folder in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        os.environ[f"WANDB_{folder}"] = str(Path.cwd())
    import wandb

    off = ("x_disable_stats", "x_disable_meta", "x_disable_machine_info", "disable_git")
    run = wandb.init(settings=wandb.Settings(console="off", **dict.fromkeys(off, True)))
    run.watch(job.model, log="gradients", log_freq=1)

    def recorded() -> int:
        names = list(run.summary.keys())
        run.finish()
        return sum(name.startswith("gradients/") for name in names)

    return Running(recorded, lambda: run.log({}))


TOOLS = {
    "none": Tool("no probe", lambda job: Running(), passes=0),
    "control": Tool("no probe, in a second process", lambda job: Running(), passes=0),
    "default": Tool("`grads` and `activations` at every step", _distprobe),
    "idle": Tool(
        "the same, on steps that are not selected",
        functools.partial(_distprobe, steps=[10**9]),
        passes=0,
    ),
    "health": Tool("`health` at every step", functools.partial(_distprobe, probes="health")),
    "pulse": Tool(
        "`monitor`, between its full steps",
        functools.partial(_distprobe, probes={"monitor": {"steps": 0}}),
    ),
    "timing": Tool("`timing` alone", functools.partial(_distprobe, probes="timing"), passes=0),
    "grads": Tool("distprobe", functools.partial(_distprobe, probes="grads")),
    "nvdlfw": Tool("nvdlfw-inspect 0.2.2", _nvdlfw_inspect, "nvdlfw-inspect==0.2.2"),
    "monitor": Tool("msprobe 26.2 monitor", _msprobe_monitor, "mindstudio-probe==26.2.0", 2),
    "wandb": Tool("`wandb.watch` 0.32", _wandb, "wandb==0.32.0"),
    "l2": Tool("msprobe 1.1.0 L2", _msprobe_l2, "mindstudio-probe==1.1.0"),
}


def add_cache_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache",
        type=Path,
        default="~/.cache/distprobe/peers",
        help="where the peers are installed (default: %(default)s)",
    )


def interpreter(requirement: str | None, cache: Path) -> str:
    """A Python with `requirement`, in an environment that takes all else from this one."""
    if requirement is None:
        return sys.executable
    version = "python{}.{}".format(*sys.version_info)
    folder = cache.expanduser().resolve() / version / requirement.replace("==", "-")
    python, done = folder / "bin/python", folder / "installed"
    torch = importlib.metadata.distribution("torch")
    shared = f"{Path(__file__).resolve().parents[1]}\n{torch.locate_file('')}\n"
    if not done.exists() or done.read_text() != shared:
        print(f"installing {requirement} in {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        (folder / "lib" / version / "site-packages/shared.pth").write_text(shared)
        # The pin makes pip fail before it would fetch another torch.
        install = [
            python,
            "-m",
            "pip",
            "install",
            "--no-compile",
            requirement,
            f"torch=={torch.version}",
        ]
        pip = subprocess.run(install, capture_output=True, text=True)
        if pip.returncode:
            sys.exit(f"{requirement} could not be installed on {version}:\n{pip.stderr[-2000:]}")
        done.write_text(shared)
    return str(python)
