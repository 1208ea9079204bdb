"""Saves through transformers, PEFT, Accelerate and DeepSpeed, and from sharded models."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from distprobe import attach
from distprobe.checkpoint import load_tensors
from tests.probe.jobs import Toy, batch, train
from tests.probe.saves.results import findings, merged, verdicts
from tests.probe.stacks import zero_jobs
from tests.probe.trainer_jobs import build_trainer, reset_accelerate, tiny_llama
from tests.ranks import run_ranks


def watch(root):
    return attach(probes="grads", run_dir=root / "run", merge=False, on_error="raise")


def train_language_model(model, steps=2):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
    for _ in range(steps):
        ids = torch.randint(2, 384, (4, 8))
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def test_save_pretrained_is_one_save_of_the_files_that_it_wrote(tmp_path):
    import peft

    (tmp_path / "whole").mkdir()
    torch.save(tiny_llama().state_dict(), tmp_path / "whole/pytorch_model.bin")
    with watch(tmp_path):
        model = tiny_llama()
        train_language_model(model)
        model.save_pretrained(tmp_path / "whole/older")
        train_language_model(model)
        model.save_pretrained(tmp_path / "whole")
        model.save_pretrained(tmp_path / "shards", max_shard_size="20KB", variant="fp32")
    status, run = merged(tmp_path)
    steps = {"whole/older": 1, "whole": 3, "shards": 3}
    assert verdicts(run, tmp_path) == {k: {(True, "LlamaForCausalLM", v)} for k, v in steps.items()}
    assert len(set(run.checkpoints(checkpoint=str(tmp_path / "shards"))["file"].to_pylist())) > 1
    assert len(run.checkpoints()) == len(run.shards(kind="saved_param")) == 3 * 12
    assert (status, findings(run)) == (0, [])

    with watch(root := tmp_path / "lora"):
        model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
        train_language_model(model)
        model.save_pretrained(root / "adapter")
    status, run = merged(root)
    assert run.checkpoints()["matches_live"].to_pylist() == [True] * 4


def test_a_trainers_checkpoint_and_its_final_model_are_each_recorded_once(tmp_path):
    reset_accelerate()
    arguments = {"max_steps": 2, "save_steps": 2, "report_to": [], "disable_tqdm": True}
    with watch(tmp_path):
        trainer = build_trainer({"output_dir": str(tmp_path / "out"), "use_cpu": True, **arguments})
        trainer.train()
        trainer.save_model()
    status, run = merged(tmp_path)
    held = {(True, "LlamaForCausalLM", 1)}
    assert verdicts(run, tmp_path) == {"out/checkpoint-2": held, "out": held}
    assert len(run.shards(kind="saved_param")) == len(run.checkpoints(is_weight=True)) == 2 * 12
    assert (status, findings(run)) == (0, [])


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    import transformers

    root = tmp_path_factory.mktemp("mixtral")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "vocab_size": 384}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 12}
    torch.manual_seed(0)
    with watch(root):
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))
        train_language_model(model)
        model.save_pretrained(root / "model")
    file = root / "model/model.safetensors"
    sound = {name: tensor.clone() for name, tensor in load_file(file).items()}
    assert sound.keys() - model.state_dict().keys(), "transformers no longer converts the names"
    return root, file, sound


def _zero(name, tensors):
    return torch.zeros_like(tensors[name])


def _swap(name, tensors):
    return tensors[re.sub(r"experts\.([23])", lambda m: f"experts.{5 - int(m[1])}", name)]


@pytest.mark.parametrize(
    ("changed", "change", "wrong"),
    [
        ("nothing", None, "nothing"),
        (r"experts", _zero, r"experts"),
        (r"layers\.1.*experts\.10\.w3", _zero, r"layers\.1.*\.w[13]"),
        (r"layers\.0.*experts\.[23]\.w2", _swap, r"layers\.0.*\.w2"),
        (r"layers\.0.*\.gate\.", _zero, r"layers\.0.*\.gate\."),
    ],
)
def test_experts_that_are_cut_apart_on_disk_are_matched_by_content(mixtral, changed, change, wrong):
    root, file, sound = mixtral
    save_file({k: change(k, sound) if re.search(changed, k) else v for k, v in sound.items()}, file)
    status, run = merged(root)
    rows = {row["tensor"]: row for row in run.checkpoints().to_pylist()}
    assert {name: row["matches_live"] for name, row in rows.items()} == {
        name: not re.search(wrong, name) for name in sound
    }
    assert [f.rule for f in findings(run)] == ["checkpoint_mismatch"] * status
    assert status == (change is not None)
    if change is None:
        fused = rows["model.layers.1.block_sparse_moe.experts.11.w3.weight"]["live_name"]
        assert fused == "model.layers.1.mlp.experts.gate_up_proj"


def sharded_job(root):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    rank = dist.get_rank()
    with watch(root) as probe:
        model = fully_shard(Toy(), mesh=init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        stale = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        train(model, optimizer, 2, rank)
        best = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        upload = dcp.async_save(
            {"model": model.state_dict()},
            checkpoint_id=root / "async",
            process_group=dist.new_group(backend="gloo"),
        )
        train(model, optimizer, 2, rank)
        upload.result()
        dcp.async_save(
            {"model": model.state_dict()},
            checkpoint_id=root / "process",
            async_checkpointer_type=AsyncCheckpointerType.PROCESS,
        ).result()
        half = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
        dcp.save({"model": half}, checkpoint_id=root / "half")
        dcp.save({"model": model.state_dict()}, checkpoint_id=root / "tmp")
        dcp.save({"model": best}, checkpoint_id=root / "best")
        dcp.save({"model": stale}, checkpoint_id=root / "stale")
        whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        if rank == 0:
            (root / "tmp").rename(root / "renamed")
            torch.save(whole, root / "alone.pt")
            torch.save(whole, root / "reported.pt")
        probe.checkpoint(root / "reported.pt")


def fsdp1_job(root):
    from torch.distributed.fsdp import FullyShardedDataParallel

    rank = dist.get_rank()
    with watch(root):
        model = FullyShardedDataParallel(Toy(), device_id=torch.device("cpu"), use_orig_params=True)
        train(model, torch.optim.AdamW(model.parameters(), 1e-2), 2, rank)
        dcp.save({"model": model.state_dict()}, checkpoint_id=root / "dcp")
        with FullyShardedDataParallel.summon_full_params(model):
            whole = {name: weight.clone() for name, weight in model.named_parameters()}
            dcp.save({"model": whole}, checkpoint_id=root / "summoned")


def accelerate_job(root):
    from accelerate import Accelerator

    reset_accelerate()
    accelerator = Accelerator(cpu=True)
    with watch(root):
        model = Toy()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-2))
        train(model, optimizer, 2, dist.get_rank())
        accelerator.save_state(root / "state")
        accelerator.save_model(model, root / "model")
        accelerator.save(accelerator.get_state_dict(model), root / "plain.pt")


def deepspeed_job(root, stage):
    deepspeed = zero_jobs.import_deepspeed()
    config = zero_jobs.Case(stage, "bf16").config()
    config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    with watch(root):
        model = Toy()
        model.stem.requires_grad_(False)
        model.layers[1].up.weight = model.layers[0].up.weight
        model.cube = torch.nn.Parameter(torch.rand(3, 5, 3))
        model.scalar = torch.nn.Parameter(torch.tensor(0.3), requires_grad=False)
        model.register_buffer("table", torch.rand(4))
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=zero_jobs.two_groups(model), config=config
        )
        for step in range(2):
            engine.backward(engine(batch(step, dist.get_rank()).bfloat16()).square().mean())
            engine.step()
        engine.save_checkpoint(str(root / "ds"))
        engine.save_16bit_model(str(root / "ds"))
    if stage == 3 and dist.get_rank() == 0:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        torch.save(get_fp32_state_dict_from_zero_checkpoint(str(root / "ds")), root / "joined.pt")


def all_jobs(root):
    sharded_job(root / "fsdp")
    fsdp1_job(root / "fsdp1")
    accelerate_job(root / "accelerate")
    for stage in (2, 3):
        deepspeed_job(root / f"zero{stage}", stage)
    deepspeed_job(root / "zero3-changed", 3)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    run_ranks(all_jobs, 2, root, env={"DS_ACCELERATOR": "cpu"}, prepare=zero_jobs.import_deepspeed)
    return root


def test_a_sharded_model_is_checked_whole_and_is_unchecked_if_one_rank_saves_it(ranks):
    _, run = merged(root := ranks / "fsdp")
    assert verdicts(run, root) == {
        "async": {(True, "Toy", 1)},
        "process": {(True, "Toy", 3)},
        "half": {(True, "Toy", 3)},
        "renamed": {(True, "Toy", 3)},
        "best": {(None, "Toy", 1)},
        "stale": {(False, "Toy", -1)},
        "alone.pt": {(None, "Toy", None)},
        "reported.pt": {(True, "Toy", 3)},
    }
    assert [(f.rule, f.slot) for f in run.diagnose().findings] == [
        ("checkpoint_mismatch", str(root / "stale")),
        ("unchecked_weights", str(root / "alone.pt")),
    ]
    assert set(run.summary(slot=str(root / "reported.pt"))["complete"].to_pylist()) == {True}


def test_a_model_sharded_by_fsdp1_matches_also_while_it_is_gathered(ranks):
    _, run = merged(root := ranks / "fsdp1")
    assert verdicts(run, root) == {k: {(True, "Toy", 1)} for k in ("dcp", "summoned")}


def test_accelerates_saves_match(ranks):
    status, run = merged(root := ranks / "accelerate")
    assert verdicts(run, root) == {k: {(True, "Toy", 1)} for k in ("state", "model", "plain.pt")}
    assert (status, run.diagnose().findings) == (0, ())


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeeds_saves_match(ranks, stage):
    status, run = merged(root := ranks / f"zero{stage}")
    held = {(True, "Toy", 1)}
    assert verdicts(run, root) == {"ds/pytorch_model.bin": held, "ds/global_step2": held}
    assert (status, findings(run)) == (0, [])


def test_zero_3_partitions_are_read_as_deepspeeds_own_script_joins_them(ranks):
    expected = torch.load(ranks / "zero3/joined.pt")
    assert {"stem.weight", "layers.1.up.weight", "cube", "scalar"} <= expected.keys()
    torch.testing.assert_close(
        load_tensors(ranks / "zero3/ds/global_step2"), expected, rtol=0, atol=0
    )


def test_a_changed_zero_3_partition_is_a_mismatch_and_a_missing_one_is_unchecked(ranks):
    (file,) = (root := ranks / "zero3-changed").glob("ds/*/*rank_1*optim_states.pt")
    state = torch.load(file, weights_only=False)
    state["optimizer_state_dict"]["fp32_flat_groups"][0].data[0] += 1
    torch.save(state, file)
    status, run = merged(root)
    (found,) = findings(run)
    assert (status, found.rule, found.name) == (1, "checkpoint_mismatch", "module.cube")
    assert run.checkpoints()["matches_live"].to_pylist().count(False) == 1
    file.unlink()
    assert [found.rule for found in findings(merged(root)[1])] == ["unchecked_weights"]
