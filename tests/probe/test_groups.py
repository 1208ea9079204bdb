"""FSDP1, pipelines, subgroups and trainers that shard by hand."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import distprobe
from distprobe.format.attempts import read_ranks
from distprobe.format.folder import open_folder
from tests.probe.jobs import (
    WIDTH,
    Block,
    Toy,
    assert_describes,
    assert_sketches,
    attach,
    batch,
    shards,
    summary,
    train,
)
from tests.ranks import run_ranks

WORLD = 4
FSDP1 = {
    "flat": {},
    "original": {"use_orig_params": True},
    "no_shard": {"sharding_strategy": ShardingStrategy.NO_SHARD},
    "hybrid": {"sharding_strategy": ShardingStrategy.HYBRID_SHARD},
}
SCHEDULES = ["gpipe", "1f1b_fsdp", "interleaved"]


def fsdp1(name, run_dir):
    options = dict(FSDP1[name])
    if name == "hybrid":
        options["device_mesh"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    model = FullyShardedDataParallel(
        Toy(), auto_wrap_policy=ModuleWrapPolicy({Block}), device_id=torch.device("cpu"), **options
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    probe = run_dir and attach(model, optimizer, run_dir)
    train(model, optimizer, rank=dist.get_rank())
    if probe:
        probe.close()
    return [p.detach().numpy().tobytes() for p in model.parameters()]


def stage_module(index):
    torch.manual_seed(index)
    return nn.Sequential(Block(), Block())


def pipeline_batch(dp_rank):
    return torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(dp_rank))


def pipeline(name, run_dir):
    """Two stages with FSDP inside each, four stages, or two chunks on each of four ranks."""
    rank, group, dp_rank = dist.get_rank(), None, 0
    indices, count = ([rank, rank + 4], 8) if name == "interleaved" else ([rank], 4)
    if name == "1f1b_fsdp":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
        indices, count, group, dp_rank = [rank // 2], 2, mesh["pp"].get_group(), rank % 2
    modules = {f"chunk{index}": stage_module(index) for index in indices}
    if group is not None:
        fully_shard(*modules.values(), mesh=mesh["dp"]).set_force_sum_reduction_for_comms(True)
    stages = [
        pipelining.PipelineStage(module, index, count, torch.device("cpu"), group=group)
        for index, module in zip(indices, modules.values(), strict=True)
    ]
    loss = nn.functional.mse_loss
    if name == "interleaved":
        schedule = pipelining.ScheduleInterleaved1F1B(stages, 4, loss_fn=loss)
    else:
        kind = pipelining.ScheduleGPipe if name == "gpipe" else pipelining.Schedule1F1B
        schedule = kind(stages[0], 4, loss_fn=loss)
    parameters = [p for module in modules.values() for p in module.parameters()]
    optimizer = torch.optim.SGD(parameters, lr=0.1)
    model = modules if name == "interleaved" else stages[0].submod
    exclude = "chunk7.1" if name == "interleaved" else None
    probe = run_dir and attach(model, optimizer, run_dir, exclude=exclude)
    for _ in range(2):
        inputs = [pipeline_batch(dp_rank)] if 0 in indices else []
        target = torch.zeros(8, WIDTH) if count - 1 in indices else None
        schedule.step(*inputs, target=target)
        optimizer.step()
        optimizer.zero_grad()
        if name == "gpipe":
            # After this the stages infer their shapes again.
            with torch.no_grad():
                schedule.eval(*inputs, target=target)
    if probe:
        probe.close()
    return [getattr(p, "to_local", p.detach)().detach().numpy().tobytes() for p in parameters]


def full_weights():
    torch.manual_seed(0)
    return {"column": torch.randn(8, 3), "gated": torch.randn(8, 3), "odd": torch.randn(3, 5)}


def by_hand(run_dir, declare):
    """Two tensor-parallel pairs, with Megatron's marks and its main_grad."""
    rank = dist.get_rank()
    full, part = full_weights(), rank % 2
    model = nn.ParameterDict(
        {
            "column": full["column"].chunk(2)[part].clone(),
            "gated": torch.cat([half.chunk(2)[part] for half in full["gated"].chunk(2)]),
            "odd": full["odd"].chunk(2, 1)[part].clone(),
            "norm": torch.ones(3),
        }
    )
    for name, stride in (("column", 1), ("gated", 2)):
        model[name].tensor_model_parallel = True
        model[name].partition_dim, model[name].partition_stride = 0, stride
    keys = {
        "tp_group": [rank - part, rank - part + 1],
        "dp_group": f"{part}-3:2",
        "shard_dims": {"odd": (1, 5)},
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with attach(model, optimizer, run_dir, "grads", **(keys if declare else {})):
        for parameter in model.values():
            parameter.main_grad = parameter.detach() * 2
        optimizer.step()


def subgroups(run_dir):
    rank = dist.get_rank()
    group, _ = dist.new_subgroups(2)
    model = DistributedDataParallel(Toy(seed=rank // 2), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with attach(model, optimizer, run_dir, "params"):
        train(model, optimizer, rank=rank)


def one_rank(run_dir):
    model = DistributedDataParallel(Toy())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    probe = attach(model, optimizer, run_dir) if dist.get_rank() == 2 else None
    train(model, optimizer, rank=dist.get_rank())
    if probe:
        probe.close()


def misspelt(run_dir):
    model = DistributedDataParallel(Toy())
    with pytest.raises(distprobe.ConfigError) as error:
        attach(model, None, run_dir, include="layer.1")
    return str(error.value)


def all_jobs(root):
    results = {}
    for name, job in (dict.fromkeys(FSDP1, fsdp1) | dict.fromkeys(SCHEDULES, pipeline)).items():
        results[name] = (job(name, None), job(name, root / name))
    by_hand(root / "declared", declare=True)
    by_hand(root / "undeclared", declare=False)
    subgroups(root / "subgroups")
    one_rank(root / "one-rank")
    results["misspelt"] = misspelt(root / "misspelt")
    return results


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root = tmp_path_factory.mktemp("groups")
    return root, run_ranks(all_jobs, WORLD, root)


@pytest.mark.parametrize("name", [*FSDP1, *SCHEDULES])
def test_weights_are_bit_identical_with_every_probe_on(jobs, name):
    for rank in jobs[1]:
        assert rank[name][0] == rank[name][1]


@pytest.mark.parametrize("name", FSDP1)
def test_fsdp1_rows_are_whole_tensors_under_their_real_names(jobs, name):
    rows, model = summary(jobs[0] / name), Toy()
    for rank in range(WORLD):
        (model(batch(0, rank)).square().mean() / WORLD).backward()
    assert {key[2] for key in rows if key[1] == "grad"} == dict(model.named_parameters()).keys()
    assert {key[2] for key in rows if key[1] == "activation"} == {"layers.0", "layers.1"}
    for key, parameter in model.named_parameters():
        assert_describes(rows[0, "param", key, "", 0], parameter)
        for kind, slot, factor in [
            *(("grad", "", 1), ("unclipped_grad", "", 1), ("update", "", -0.1)),
            ("optimizer_state", "momentum_buffer", 1),
        ]:
            row = rows[0, kind, key, slot, 0]
            assert row["complete"] and row["global_shape"] == list(parameter.shape)
            expected = distprobe.tensor_stats(parameter.grad * factor)
            assert row["sketch"] == pytest.approx(expected.sketch, abs=1e-3 * expected.l2)
        terms = shards(jobs[0] / name, kind="local_grad", name=key, step=0)
        total = sum(torch.tensor(term["sketch"]) * term["reduce_scale"] for term in terms)
        assert_sketches(total, parameter.grad)


@pytest.mark.parametrize(
    ("name", "places", "dp_size"),
    [
        ("gpipe", [("", rank) for rank in range(4)], 1),
        ("1f1b_fsdp", [("", 0), ("", 2)], 2),
        ("interleaved", [(f"chunk{index}.", index % 4) for index in range(8)], 1),
    ],
)
def test_pipeline_stages_stay_apart_and_match_the_unsplit_model(jobs, name, places, dp_size):
    rows = summary(jobs[0] / name)
    model = nn.Sequential(*map(stage_module, range(len(places))))
    inputs = torch.cat([pipeline_batch(dp_rank) for dp_rank in range(dp_size)])
    model(inputs).square().mean().backward()
    for stage, (prefix, first_rank) in zip(model, places, strict=True):
        for kind in ("grad", "unclipped_grad"):
            row = rows[0, kind, f"{prefix}0.up.weight", "", first_rank]
            assert row["layout"] == "global" and row["complete"]
            assert_sketches(row["sketch"], stage[0].up.weight.grad)
        # Four micro-batches, and not the passes that infer shapes.
        for step in range(2):
            row = rows[step, "activation", f"{prefix}0", "", first_rank]
            assert (row["n_calls"], row["numel"]) == (4, inputs.numel())
            assert rows[step, "local_grad", f"{prefix}0.up.weight", "", first_rank]["n_calls"] == 4


def test_a_stage_records_a_pattern_that_only_another_matches(jobs):
    records = read_ranks(open_folder(jobs[0] / "interleaved"), 0)
    assert [record.patterns["chunk7.1"] for record in records] == [False, False, False, True]


def test_marked_and_declared_shards_merge_into_the_whole_gradient(jobs):
    rows = summary(jobs[0] / "declared")
    for name, weight in {**full_weights(), "norm": torch.ones(3)}.items():
        assert_describes(rows[0, "grad", name, "", 0], weight * 2)
        assert rows[0, "grad", name, "", 0]["replicas_agree"]


def test_a_layout_that_cannot_be_known_is_local(jobs):
    assert {row["layout"] for row in shards(jobs[0] / "undeclared")} == {"local"}


def test_ddp_subgroups_are_not_taken_for_replicas_of_each_other(jobs):
    rows = summary(jobs[0] / "subgroups")
    for first_rank in (0, 2):
        row = rows[0, "param", "stem.weight", "", first_rank]
        assert (row["replicas_agree"], row["n_ranks"]) == (True, 2)
        assert_describes(row, Toy(seed=first_rank // 2).stem.weight)


def test_attaching_on_one_rank_hangs_nobody(jobs):
    assert {(row["rank"], row["step"]) for row in shards(jobs[0] / "one-rank")} == {(2, 0), (2, 1)}


def test_a_misspelt_pattern_stops_every_rank_that_holds_the_whole_model(jobs):
    assert all("did you mean 'layers.1'" in rank["misspelt"] for rank in jobs[1])
    assert not (jobs[0] / "misspelt").exists()


def test_diagnose_says_when_no_layout_lets_it_check_replicas(jobs):
    def said(name):
        notes = distprobe.open_run(jobs[0] / name).diagnose().notes
        return [note.partition(",")[0] for note in notes if "replicas" in note]

    assert said("undeclared") == ["replicas went unchecked for 4 parameters"]
    assert said("declared") == []
