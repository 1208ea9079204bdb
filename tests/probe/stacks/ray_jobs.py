"""One job under Ray Train and one in plain actors, on a Ray that reaches only the loopback.

`python ray_jobs.py FOLDER` runs both, and each rank saves its steps there.
"""

import os
import pickle
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from distprobe.format.attempts import read_ranks
from distprobe.format.folder import open_folder
from tests.probe.jobs import Toy, attach, batch, whole
from tests.stacks import use_stacks

STEPS = 3


def environment(home):
    """The variables that keep Ray from other hosts. They are needed before it is imported."""
    # Without this file Ray asks the clouds' metadata hosts, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        # With clusters on, it finds its own address by a socket to a public one.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # torch's store asks the name server what the loopback address is called.
        "RES_OPTIONS": "attempts:0",
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
        "GLOO_SOCKET_IFNAME": "lo",
    }


class Rank:
    def __init__(self, wrap=torch.nn.parallel.DistributedDataParallel):
        self.model = wrap(Toy())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-2)
        self.steps = []

    def step(self):
        loss = self.model(batch(len(self.steps), dist.get_rank())).square().mean()
        loss.backward()
        named = dict(self.model.module.named_parameters())
        tensors = {("param", name): whole(p) for name, p in named.items()}
        tensors |= {("grad", name): whole(p.grad) for name, p in named.items()}
        self.steps.append({"loss": loss.item(), "tensors": tensors})
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def without_ray():
    rank = Rank()
    for _ in range(STEPS):
        rank.step()
    return rank.steps


def _keep(steps, folder, job):
    Path(folder, f"{job}{dist.get_rank()}.pickle").write_bytes(pickle.dumps(steps))


def _train_loop(config):
    import ray.train.torch

    rank = Rank(ray.train.torch.prepare_model)
    for _ in range(STEPS):
        loss = rank.step()
        with tempfile.TemporaryDirectory() as staging:
            checkpoint = None
            if dist.get_rank() == 0:
                torch.save(rank.model.module.state_dict(), Path(staging, "model.pt"))
                checkpoint = ray.train.Checkpoint.from_directory(staging)
            ray.train.report({"loss": loss}, checkpoint)
    _keep(rank.steps, config["folder"], "train")


class Actor(Rank):
    def __init__(self, folder, rank):
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        super().__init__()

    def keep(self, folder):
        _keep(self.steps, folder, "actors")


def crash_on_ray_trains_thread(run_dir):
    """What a worker of Ray Train goes through when its loop raises. It needs no cluster."""
    use_stacks()
    from ray.train.v2._internal.execution.worker_group.thread_runner import ThreadRunner

    def loop():
        attach(None, None, run_dir, "grads")
        without_ray()
        raise ValueError("no more data")

    (runner := ThreadRunner()).run(loop)
    runner._thread.join()
    (record,) = read_ranks(open_folder(run_dir), 0)
    return record


def main(folder):
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0", "use environment()"
    ray.init(
        "local",
        num_cpus=2,
        # If it found a TPU, it would ask a metadata host for the type.
        resources={"TPU": 0},
        include_dashboard=False,
        object_store_memory=80 * 2**20,
        _node_ip_address="127.0.0.1",
    )
    TorchTrainer(
        _train_loop,
        train_loop_config={"folder": folder},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=folder),
    ).fit()
    actors = [ray.remote(Actor).remote(folder, rank) for rank in range(2)]
    for _ in range(STEPS):
        ray.get([actor.step.remote() for actor in actors])
    ray.get([actor.keep.remote(folder) for actor in actors])


if __name__ == "__main__":
    main(sys.argv[1])
