"""DeepSpeed's optimizers and ZeRO stages, held to what the engine reports and gathers."""

import gc
import itertools
import math
import weakref
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

import distprobe
from tests.probe.jobs import (
    Toy,
    assert_sketches,
    attach,
    batch,
    shards,
    summary,
    train,
)
from tests.probe.stacks import zero_jobs
from tests.probe.stacks.checks import assert_gathered, norm_of
from tests.probe.stacks.zero_jobs import CLIP, SKIPPED, STEPS, Case
from tests.ranks import run_ranks

TABLE = itertools.product(range(4), ("fp32", "fp16"), (1, 3), (1, 2))
CASES = [
    *(Case(*row) for row in TABLE),
    *(Case(stage, "bf16", 3) for stage in range(4)),
    *(Case(stage, "fp16", 3, variant="offload") for stage in (1, 2, 3)),
    *(Case(stage, "bf16", 3, variant="fp32_grads") for stage in (1, 2, 3)),
    Case(0, "fp16", 3, variant="fused"),
]
WRAPPINGS = ("ddp", "fsdp2", "zero2", "zero3")
ENVIRONMENT = {"DS_ACCELERATOR": "cpu"}


def wrapped_job(wrapping, run_dir):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with attach(None, None, run_dir):
        model = Toy()
        if wrapping == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model)
        elif wrapping == "fsdp2":
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        optimizer = zero_jobs.two_groups(model)
        if wrapping in ("ddp", "fsdp2"):
            train(model, optimizer, STEPS, dist.get_rank())
            return
        config = Case(int(wrapping[-1])).config() | {"gradient_clipping": 0.0}
        deepspeed = zero_jobs.import_deepspeed()
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for step in range(STEPS):
            engine.backward(engine(batch(step, dist.get_rank())).square().mean())
            engine.step()


def poisoned_job(stage, run_dir):
    case = Case(stage, "bf16")
    engine = zero_jobs.build(case)
    with (
        pytest.raises(distprobe.NonFiniteError) as raised,
        attach(engine, engine.optimizer, run_dir, "params", steps="0", stop_on_nan=True),
    ):
        zero_jobs.train(engine, case, poisoned=2)
    return str(raised.value), engine.global_steps


def survivors(stage, run_dir):
    """Which of a job's objects outlive it, while the probe is still open."""
    with attach(None, None, run_dir) if run_dir else nullcontext():
        engine = zero_jobs.build(Case(stage))
        zero_jobs.train(engine, Case(stage))
        parts = (engine, engine.module, engine.optimizer, engine.basic_optimizer)
        references = list(map(weakref.ref, parts))
        engine.destroy()
        del engine, parts
        gc.collect()
        return [reference() is not None for reference in references]


def trainer_job(stage, precision, run_dir):
    import transformers

    zero_jobs.import_deepspeed()
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=31, num_hidden_layers=1, **sizes)
    tokens = torch.randint(31, (72, 8))
    with attach(None, None, run_dir, "health"):
        arguments = transformers.TrainingArguments(
            output_dir=f"{run_dir}-output",
            deepspeed=Case(stage, precision, 3).config(),
            per_device_train_batch_size=4,
            gradient_accumulation_steps=3,
            max_grad_norm=CLIP,
            learning_rate=1e-2,
            max_steps=3,
            logging_steps=1,
            fp16=precision == "fp16",
            optim="adamw_torch",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            transformers.LlamaForCausalLM(config),
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
        )
        trainer.train()
    assert trainer.model_wrapped.zero_optimization_stage() == stage
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def prepare():
    zero_jobs.import_deepspeed()
    # DeepSpeed collects garbage many times as it builds an engine. This makes that quick.
    gc.freeze()


def all_jobs(root):
    results = {}
    for case in CASES:
        if case.world_size == dist.get_world_size():
            gc.freeze()
            results[case] = zero_jobs.run(case, None)[0], *zero_jobs.run(case, root / str(case))
    if dist.get_world_size() == 1:
        for stage in range(4):
            results["survivors", stage] = [
                survivors(stage, run_dir) for run_dir in (None, root / f"survivors{stage}")
            ]
        return results
    for wrapping in WRAPPINGS:
        wrapped_job(wrapping, root / wrapping)
    for stage in range(4):
        results["nan", stage] = poisoned_job(stage, root / f"nan{stage}")
    for stage, precision in TRAINERS:
        results["trainer", stage] = trainer_job(stage, precision, root / f"trainer{stage}")
    return results


TRAINERS = [(2, "fp16"), (3, "fp32")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("zero")


@pytest.fixture(scope="module")
def results(root):
    """Each job's results, by rank."""
    found = {}
    for world_size in (1, 2):
        for rank in run_ranks(all_jobs, world_size, root, env=ENVIRONMENT, prepare=prepare):
            for key, result in rank.items():
                found.setdefault(key, []).append(result)
    return found


def assert_same_bits(plain, probed):
    for before, after in zip(plain, probed, strict=True):
        assert (before.loss, before.skipped) == (after.loss, after.skipped)
        torch.testing.assert_close(before.final, after.final, rtol=0, atol=0)


def assert_reports_agree(rows, case, by_rank):
    assert {key[0] for key in rows} == {report.number for report in by_rank[0]}
    for reports in zip(*by_rank, strict=True):
        report, step = reports[0], reports[0].number
        assert report.skipped == (case.precision == "fp16" and step == SKIPPED)
        loss = np.mean([each.loss for each in reports])
        assert rows[step, "logged", "loss", "", 0]["mean"] == pytest.approx(loss, rel=1e-6)
        for kind, slot in (("grad", ""), ("update", ""), ("optimizer_state", "exp_avg")):
            own = [rows[step, kind, name, slot, 0] for name in ("head.weight", "head.bias")]
            assert [row["lr"] for row in own] == report.rates
            assert {row["loss_scale"] for row in own} == {report.scale}
        if report.norm is not None and not report.skipped:
            # Its unfused optimizer reports a norm that still carries the scale.
            scaled = case.stage == 0 and case.precision == "fp16" and case.variant != "fused"
            norm = report.norm / (report.scale if scaled else 1)
            assert norm_of(rows, step, "unclipped_grad") == pytest.approx(norm, rel=1e-5)


def assert_tensors_agree(rows, reports):
    for report in reports:
        step, unclipped = report.number, report.tensors["unclipped_grad", ""]
        for (kind, slot), tensors in report.tensors.items():
            for name, tensor in tensors.items():
                assert_gathered(rows[step, kind, name, slot, 0], tensor)
        norm = math.hypot(*(np.linalg.norm(g.double().numpy()) for g in unclipped.values()))
        clip = min(1, CLIP / (norm + 1e-6))
        for name, gradient in unclipped.items():
            row = rows[step, "grad", name, "", 0]
            if report.skipped:
                assert row["n_nan"] + row["n_inf"] == (~gradient.isfinite()).sum()
            else:
                assert row["complete"] and row["numel"] == gradient.numel()
                assert_sketches(row["sketch"], gradient * clip, f"{name} at {step}")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_step_is_what_the_engine_reports_and_training_is_unchanged(root, results, case):
    for plain, probed, messages in results[case]:
        assert_same_bits(plain, probed)
        assert messages == []
    rows = summary(root / str(case))
    assert_reports_agree(rows, case, [probed for _, probed, _ in results[case]])
    assert_tensors_agree(rows, results[case][0][1])
    if case.stage or case.precision != "fp16":
        # Clipping had work to do. Without ZeRO, DeepSpeed's fp16 gradients are too small for it.
        assert norm_of(rows, 0, "grad") == pytest.approx(CLIP, rel=1e-4)


@pytest.mark.parametrize("stage", range(4))
def test_the_ranks_local_gradients_add_up_to_the_reduced_one(root, results, stage):
    reduced = results[Case(stage)][0][1][0].tensors["unclipped_grad", ""]
    terms = shards(root / str(Case(stage)), kind="local_grad", step=0)
    for name, gradient in reduced.items():
        sketches = [torch.tensor(term["sketch"]) for term in terms if term["name"] == name]
        assert_sketches(sum(sketches) / 2, gradient)


@pytest.mark.parametrize("case", [case for case in CASES if case.precision == "fp16"], ids=str)
def test_gradients_that_backward_makes_in_fp16_are_those_of_fp32(root, results, case):
    exact = summary(root / str(replace(case, precision="fp32", variant="")))
    rows = summary(root / str(case))
    keys = [key for key in exact if key[0] == 0 and key[1] in ("local_grad", "activation_grad")]
    assert len({key[1] for key in keys}) == 2
    for key in keys:
        assert rows[key]["l2"] == pytest.approx(exact[key]["l2"], rel=0.02), key


@pytest.mark.parametrize("wrapping", WRAPPINGS[1:])
def test_one_model_compares_close_however_it_is_sharded(root, results, wrapping):
    ours, ddp = summary(root / wrapping), summary(root / "ddp")
    assert ours.keys() == ddp.keys()
    initial = [key for key in ddp if key[:2] == (0, "param")]
    assert len(initial) == len(list(Toy().parameters()))
    assert [ours[key]["fingerprint"] for key in initial] == [
        distprobe.tensor_stats(Toy().get_parameter(key[2])).fingerprint for key in initial
    ]
    comparison = distprobe.open_run(root / "ddp").compare(root / wrapping)
    assert comparison.verdict in ("identical", "close"), comparison.first


@pytest.mark.parametrize("stage", range(4))
def test_stop_on_nan_ends_every_rank_before_the_update(results, stage):
    for rank, (message, n_steps) in enumerate(results["nan", stage]):
        assert message.startswith(f"step 2, rank {rank}: the gradient of ")
        assert n_steps == 2


@pytest.mark.parametrize("stage", range(4))
def test_a_dropped_engine_is_freed_as_it_is_without_a_probe(results, stage):
    ((plain, probed),) = results["survivors", stage]
    assert probed == plain


@pytest.mark.parametrize("stage", [stage for stage, _ in TRAINERS])
def test_rows_are_what_a_trainer_that_drives_deepspeed_prints(root, results, stage):
    rows, history = summary(root / f"trainer{stage}"), results["trainer", stage][0]
    assert {key[0] for key in rows} == {entry["step"] - 1 for entry in history} == {0, 1, 2}
    for step, entry in enumerate(history):
        assert rows[step, "logged", "loss", "", 0]["mean"] == pytest.approx(entry["loss"], rel=1e-5)
        assert rows[step, "grad", "lm_head.weight", "", 0]["lr"] == entry["learning_rate"]
        assert norm_of(rows, step, "unclipped_grad") == pytest.approx(entry["grad_norm"], rel=1e-5)
