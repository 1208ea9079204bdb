"""A real Slurm with two emulated nodes, run from a scratch folder."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

PROGRAMS = ("munged", "mungekey", "slurmctld", "slurmd", "sbatch", "srun", "scontrol")
CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={root}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/%n.pid
SlurmctldLogFile={root}/slurmctld.log
SlurmdLogFile={root}/%n.log
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=8 RealMemory=80000
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=8 RealMemory=80000
PartitionName=all Nodes=n1,n2 Default=YES State=UP
"""


def why_unavailable():
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        return f"Slurm is not installed: there is no {missing[0]}"
    return None if os.geteuid() == 0 else "the emulated Slurm nodes need root"


def until(condition, what, timeout=240):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.3)
    return result


class Cluster:
    def __init__(self, config):
        self.env = {**os.environ, "SLURM_CONF": str(config), "PYTHON": sys.executable}
        self.env["GLOO_SOCKET_IFNAME"] = "lo"

    def run(self, *command, cwd=None, check=True, **env):
        done = subprocess.run(
            list(map(str, command)), cwd=cwd, env=self.env | env, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def job(self, job):
        words = self.run("scontrol", "--oneliner", "show", "job", job).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def wait(self, job):
        until(lambda: self.job(job)["JobState"] in ("COMPLETED", "FAILED"), f"job {job}")
        return self.job(job)


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def running_cluster():
    # Not under pytest's folder: socket paths are short, and munge wants every parent searchable.
    with tempfile.TemporaryDirectory(prefix="slurm-") as scratch, ExitStack() as stack:
        root = Path(scratch)
        root.chmod(0o755)
        host = socket.gethostname().split(".")[0]
        (root / "slurm.conf").write_text(CONFIG.format(root=root, host=host, ports=_free_ports(3)))
        cluster = Cluster(root / "slurm.conf")

        def start(*command):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            daemon = subprocess.Popen(command, env=cluster.env, **quiet)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        cluster.run("mungekey", "--create", f"--keyfile={root}/munge.key")
        files = [f"--{name}-file={root}/munge.{name}" for name in ("key", "pid", "log", "seed")]
        start("munged", "--foreground", f"--socket={root}/munge.socket", *files)
        until((root / "munge.socket").exists, "munge", 30)
        start("slurmctld", "-D")
        for node in ("n1", "n2"):
            start("slurmd", "-D", "-N", node)
        states = ("sinfo", "--noheader", "--Node", "--format=%T")
        until(lambda: cluster.run(*states, check=False).split() == ["idle"] * 2, "the nodes", 60)
        try:
            yield cluster
        finally:
            cluster.run("scancel", "--partition=all")
            until(lambda: not cluster.run("squeue", "--noheader"), "the jobs to end", 90)
