"""`distprobe run` and `distprobe env` probe every training process, and change nothing else."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from distprobe.cli import main
from distprobe.format.attempts import read_attempts, read_ranks
from distprobe.format.folder import open_folder
from tests.launch.cluster import until

PYTHON = sys.executable
RUN = [PYTHON, "-m", "distprobe", "run", "+probe=grads"]
CAPTURE = [PYTHON, "-m", "distprobe.capture", "+probe=grads"]
LOCAL = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}

# Rank r's input at step s is (r + 1) * (s + 1), so the averaged gradient is 1.5 * (s + 1).
TRAINER = """
import os, subprocess, sys, torch
import torch.distributed as dist
import torch.multiprocessing as mp

class Features(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, step):
        helper = torch.nn.Linear(1, 1)
        torch.optim.SGD(helper.parameters(), 0.1)
        helper(torch.ones(1))
        return step + 1.0

def work(rank=None, store=None):
    if store:
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    else:
        dist.init_process_group("gloo")
    rank = dist.get_rank()
    os.makedirs(f"elsewhere{rank}")
    os.chdir(f"elsewhere{rank}")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    context = "spawn" if "helpers" in sys.argv and rank == 0 else "fork"
    loader = torch.utils.data.DataLoader(Features(), num_workers=1, multiprocessing_context=context)
    for x in loader:
        model(torch.full((2,), (rank + 1) * x.item())).backward()
        optimizer.step()
        optimizer.zero_grad()
    if "helpers" in sys.argv and rank == 1:
        subprocess.run([sys.executable, __file__, "evaluate"], check=True)
    dist.barrier()
    if "crash" in sys.argv and rank == 1:
        raise ValueError("no more data")
    if "crash" in sys.argv:
        torch.futures.Future().wait()
    dist.destroy_process_group()

if __name__ == "__main__":
    if "evaluate" in sys.argv:
        Features()[0]
    elif method := {"spawn", "fork"} & set(sys.argv):
        mp.start_processes(work, [f"file://{os.getcwd()}/store"], 2, start_method=method.pop())
    else:
        work()
"""
LIGHTNING = """
import lightning, torch

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))

    def training_step(self, x):
        return (self.weight * x * (self.global_rank + 1)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True,
    use_distributed_sampler=False,
)
trainer.fit(Task(), torch.utils.data.DataLoader(torch.tensor([1.0, 2.0, 3.0])))
"""
ALONE = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.full((2,), 3.0)).backward()
optimizer.step()
"""


@pytest.fixture(autouse=True)
def _scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in LOCAL.items():
        monkeypatch.setenv(name, value)
    for name, source in (("train", TRAINER), ("fit", LIGHTNING), ("alone", ALONE)):
        Path(f"{name}.py").write_text(source)


def job(*command, status=0, **keys):
    done = subprocess.run(command, capture_output=True, text=True, timeout=400, **keys)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def gradients(run="runs/latest"):
    return pd.read_parquet(f"{run}/summary.parquet").query("kind == 'grad' and name == 'weight'")


LAUNCHERS = {
    "torchrun, with helpers": [
        *(*RUN, "--", PYTHON, "-m", "torch.distributed.run", "--nproc_per_node=2"),
        *("--master_addr=127.0.0.1", "--master_port=PORT", "train.py", "helpers"),
    ],
    "accelerate": [
        *(
            *RUN,
            "--",
            PYTHON,
            "-m",
            "accelerate.commands.launch",
            "--multi_gpu",
            "--num_processes=2",
        ),
        *("--main_process_ip=127.0.0.1", "--main_process_port=PORT", "train.py"),
    ],
    "deepspeed": [
        *(*RUN, "--", PYTHON, "-m", "deepspeed.launcher.runner", "--hostfile=absent"),
        *("--num_accelerators=2", "--master_addr=127.0.0.1", "--master_port=PORT", "train.py"),
    ],
    "mp.spawn": [*RUN, "ranks=0-1", "dp_group=2", "--", PYTHON, "train.py", "spawn"],
    "forked ranks": [*RUN, "--", PYTHON, "train.py", "fork"],
    "capture of mp.spawn": [*CAPTURE, "ranks=0-1", "--", "train.py", "spawn"],
    "capture of Lightning": [*CAPTURE, "--", "fit.py"],
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_every_rank_under_a_launcher_is_probed_into_one_attempt(launcher):
    port = free_port()
    done = job(*(word.replace("=PORT", f"={port}") for word in LAUNCHERS[launcher]))
    assert len(list(Path().rglob("run.json"))) == 1
    assert "DistprobeWarning" not in done.stderr and done.stderr.count("distprobe show") == 1
    folder = open_folder("runs/latest")
    assert [attempt.world_size for attempt in read_attempts(folder)] == [2]
    assert [rank.status for rank in read_ranks(folder, 0)] == ["finished"] * 2
    rows = gradients()
    assert rows[["step", "mean", "n_ranks"]].values.tolist() == [
        [0, 1.5, 2],
        [1, 3, 2],
        [2, 4.5, 2],
    ]


def test_a_crash_in_a_spawned_rank_is_quoted_by_diagnose(capsys):
    done = job(*RUN, "--", PYTHON, "train.py", "spawn", "crash", status=1)
    assert "next, run: distprobe diagnose" in done.stderr
    assert main(["diagnose", "runs/latest"]) == 1
    assert "rank 1 failed with ValueError: no more data" in capsys.readouterr().out


def test_the_variables_that_env_prints_do_the_same(capsys):
    assert main(["env", "+probe=grads", "run_dir=it's $a run"]) == 0
    Path("sub").mkdir()
    # distprobe's own modules import torch here, before the script does.
    Path("sub/alone.py").write_text(f"from distprobe import tensor_stats\n{ALONE}")
    job("sh", "-c", f'{capsys.readouterr().out}cd sub; "$0" alone.py', PYTHON)
    assert gradients("it's $a run")["mean"].tolist() == [3]


def test_the_formats_of_env_agree(capsys):
    assert main(["env", "--format", "json"]) == 0
    variables = json.loads(capsys.readouterr().out)
    assert main(["env", "--format", "dotenv"]) == 0
    assert dict(line.split("=", 1) for line in capsys.readouterr().out.splitlines()) == variables
    assert not Path("runs").exists()


@pytest.mark.parametrize("own", ["", "import builtins; builtins.mark = 7", "import absent"])
def test_a_process_without_torch_loads_nothing_more_and_keeps_its_sitecustomize(own, capsys):
    Path("site").mkdir()
    if own:
        Path("site/sitecustomize.py").write_text(own)
    plain = {**os.environ, "PYTHONPATH": str(Path("site").absolute())}
    probed = plain | json.loads(job(*RUN[:3], "env", "--format=json", env=plain).stdout)
    look = (
        "import sys; print(sorted({*sys.modules} - {'sitecustomize'}), sys.path, dir(__builtins__))"
    )
    bare, seen = (job(PYTHON, "-c", look, env=each) for each in (plain, probed))
    assert (seen.stdout, seen.stderr) == (bare.stdout, bare.stderr)
    assert ("'mark'" in seen.stdout) == ("mark" in own)


def test_a_python_that_lacks_distprobes_libraries_says_so_and_goes_on():
    Path("duck").mkdir()
    Path("duck/pyarrow.py").write_text("raise ImportError('no pyarrow here')")
    done = job(*RUN, "--", "sh", "-c", 'PYTHONPATH=$PYTHONPATH:duck "$0" alone.py', PYTHON)
    assert "is not probed, and goes on: ImportError: no pyarrow here" in done.stderr


@pytest.mark.parametrize(
    ("source", "status", "diagnosis", "why"),
    [
        ("print('hello')", 0, 2, "no Python process under the command imported torch"),
        ("import torch", 0, 2, "nothing was captured"),
        ("import torch; {}['lr']", 1, 1, "failed with KeyError: 'lr'"),
        ("raise SystemExit(7)", 7, 1, "failed with exit status 7"),
    ],
)
def test_a_command_that_trains_nothing_leaves_the_reason(capsys, source, status, diagnosis, why):
    assert "nothing was captured" in job(*RUN, "--", PYTHON, "-c", source, status=status).stderr
    assert main(["diagnose", "runs/latest"]) == diagnosis
    printed = " ".join(capsys.readouterr().out.split())
    assert why in printed and "no findings" not in printed


@pytest.mark.parametrize(
    ("key", "message"), [("include=absent", "matches none"), ("ranks=0-1", "the world size is 1")]
)
def test_a_job_that_a_rank_refuses_is_one_message_and_leaves_no_run(key, message):
    done = job(*RUN, key, "--", PYTHON, "alone.py", status=1)
    assert message in done.stderr and len(done.stderr.splitlines()) == 1
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["+probe=gards", "--", "touch", "ran"], "did you mean 'grads'?"),
        (["steps=5-2", "--", "touch", "ran"], "runs backward"),
        (["train.lr=1", "--", "touch", "ran"], "unknown key 'train.lr'"),
        (["--", "alone.py"], "write -- python alone.py"),
        (["touch", "ran"], "no command follows --"),
    ],
)
def test_bad_configuration_is_refused_before_the_command_starts(capsys, words, message):
    assert main(["run", *words]) == 2
    assert message in capsys.readouterr().err
    assert not Path("ran").exists() and not Path("runs").exists()


def test_arguments_input_and_output_are_the_commands_own():
    words = ["--", "-h", "a b", "$HOME", "x=1"]
    done = job(*RUN, "--", "sh", "-c", 'cat; printf "<%s>" "$@"', "sh", *words, input="typed")
    assert done.stdout == "typed" + "".join(f"<{word}>" for word in words)


COUNTS_SIGNALS = """
import os, signal, sys
number = int(sys.argv[1])
signal.pthread_sigmask(signal.SIG_BLOCK, [number])
print(os.getpid(), flush=True)
signal.sigwait([number])
sys.exit(11 if signal.sigtimedwait([number], 1.0) else 10)
"""


def started(number):
    command = [*RUN, "--", PYTHON, "-c", COUNTS_SIGNALS, str(int(number))]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
    with process.stdout:
        return process, int(process.stdout.readline())


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["process", "group"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_the_command_gets_each_signal_once(number, send):
    process, _ = started(number)
    send(process.pid, number)
    assert process.wait(60) == 10


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_deadly_signal_ends_both_the_command_and_run(number):
    process, child = started(signal.SIGUSR2)
    process.send_signal(number)
    assert process.wait(60) == -number
    status = Path(f"/proc/{child}/stat")
    until(lambda: not status.exists() or ") Z" in status.read_text(), "the command to end", 30)
