"""Hugging Face Trainer, PEFT, Accelerate and Lightning: with no code, and with the callbacks."""

import os
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

import distprobe
from distprobe.cli import main
from tests.probe.jobs import Toy, assert_describes, attach, batch, bits, shards
from tests.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
KEYS = {"probes": "all", "merge": False, "on_error": "raise"}


def steps(run_dir, **filters):
    return sorted({row["step"] for row in shards(run_dir, **filters)})


def matches(run_dir):
    assert main(["merge", str(run_dir)]) == 0
    return distprobe.open_run(run_dir).checkpoints().to_pylist()


def fit_trainer(folder, lora=False, callbacks=(), resume=None):
    import transformers

    transformers.set_seed(0)
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_positions": 8, "vocab_size": 50}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["c_attn"]))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (32, 8))]
    arguments = transformers.TrainingArguments(
        output_dir=str(folder),
        use_cpu=True,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=not lora,
        max_grad_norm=0.01,
        optim="adamw_torch",
        save_steps=2,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data[:2], callbacks=list(callbacks)
    )
    trainer.train(resume)
    return bits(model), [
        log["grad_norm"] for log in trainer.state.log_history if "grad_norm" in log
    ]


@pytest.mark.parametrize("lora", [False, True])
def test_trainer_with_no_code_is_unchanged_and_its_norms_and_checkpoints_agree(tmp_path, lora):
    run_dir = tmp_path / "run"
    with attach(None, None, run_dir):
        weights, norms = fit_trainer(tmp_path / "probed", lora)
    assert weights == fit_trainer(tmp_path / "plain", lora)[0]
    for step, norm in enumerate(norms):
        rows = shards(run_dir, kind="unclipped_grad", step=step)
        assert sum(row["l2"] ** 2 for row in rows) ** 0.5 == pytest.approx(norm, rel=1e-5)
        assert all("lora_" in row["name"] for row in rows) == lora
        # Two micro-batches, with no recomputation and no evaluation among them.
        assert len(shards(run_dir, kind="logged", name="loss", step=step)) == 2
        assert len(shards(run_dir, kind="activation", step=step)) == 2 * 2
    saved = [row for row in matches(run_dir) if row["file"].endswith(".safetensors")]
    assert {(row["step"], row["matches_live"]) for row in saved} == {(1, True), (3, True)}


def test_the_trainer_callback_resumes_at_the_trainers_own_step(tmp_path):
    fit_trainer(tmp_path)
    (tmp_path / "checkpoint-2/optimizer.pt").unlink()
    callback = distprobe.TrainerCallback(run_dir=tmp_path / "run", **KEYS)
    fit_trainer(tmp_path, callbacks=[callback], resume=str(tmp_path / "checkpoint-2"))
    assert steps(tmp_path / "run", kind="grad") == steps(tmp_path / "run", name="loss") == [2, 3]
    assert steps(tmp_path / "run", kind="saved_param") == [3]


def accelerated(run_dir):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    with attach(None, None, run_dir) if run_dir else nullcontext():
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision="bf16")
        raw = Toy()
        model, optimizer = accelerator.prepare(raw, torch.optim.Adam(raw.parameters()))
        for index in range(4):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch(index, dist.get_rank())).square().mean())
                gradient = raw.head.weight.grad.clone()
                optimizer.step()
                optimizer.zero_grad()
    return bits(raw), gradient


def accelerated_twice(run_dir):
    return accelerated(None), accelerated(run_dir)


def test_accelerate_with_no_code_counts_real_steps_and_knows_its_layout(tmp_path):
    (plain, gradient), (probed, _) = run_ranks(accelerated_twice, 2, tmp_path)[0]
    assert plain == probed
    assert steps(tmp_path) == [0, 1]
    for row in shards(tmp_path, kind="grad", step=1, name="head.weight"):
        assert (row["n_replicas"], row["compute_dtype"]) == (2, "bfloat16")
        assert_describes(row, gradient)


def fit_lightning(folder, callbacks=(), resume=None, epochs=2):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Toy()

        def training_step(self, inputs, index):
            return self.net(inputs).square().mean()

        def validation_step(self, inputs, index):
            self.net(inputs)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    module = Module()
    trainer = lightning.Trainer(
        default_root_dir=folder,
        accelerator="cpu",
        max_epochs=epochs,
        gradient_clip_val=0.01,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=list(callbacks),
    )
    loader = torch.utils.data.DataLoader([batch(0), batch(1)], batch_size=None)
    trainer.fit(module, loader, loader, ckpt_path=resume)
    return bits(module), trainer.checkpoint_callback.best_model_path


def test_lightning_with_no_code_is_unchanged_and_reports_its_checkpoint(tmp_path):
    run_dir = tmp_path / "run"
    with attach(None, None, run_dir):
        weights, _ = fit_lightning(tmp_path / "probed")
    assert weights == fit_lightning(tmp_path / "plain")[0]
    for name in ("net.layers.0", "loss"):
        rows = [row for row in shards(run_dir, name=name) if row["kind"] != "activation_grad"]
        assert [row["step"] for row in rows] == [0, 1, 2, 3]
    model = Toy()
    model(batch(0)).square().mean().backward()
    (row,) = shards(run_dir, kind="unclipped_grad", step=0, name="net.head.weight")
    assert_describes(row, model.head.weight.grad)
    clipped = sum(row["l2"] ** 2 for row in shards(run_dir, kind="grad", step=0)) ** 0.5
    assert clipped == pytest.approx(0.01, rel=1e-4)
    assert_describes(*shards(run_dir, kind="input", step=3), batch(1))
    saved = [row for row in matches(run_dir) if "net." in (row["tensor"] or "")]
    assert [(row["step"], row["matches_live"]) for row in saved] == [(3, True)] * 16


def test_the_lightning_callback_resumes_at_the_trainers_own_step(tmp_path):
    _, saved = fit_lightning(tmp_path, epochs=1)
    callback = distprobe.LightningCallback(run_dir=tmp_path / "run", **KEYS)
    fit_lightning(tmp_path, [callback], saved)
    assert steps(tmp_path / "run", kind="grad") == steps(tmp_path / "run", name="loss") == [2, 3]
    assert steps(tmp_path / "run", kind="saved_param") == [3]


def test_several_trainers_in_one_script_keep_their_steps_losses_and_checkpoints_apart(tmp_path):
    run_dir = tmp_path / "run"
    with attach(None, None, run_dir, "health"):
        for fold in range(2):
            fit_trainer(tmp_path / str(fold))
    assert (
        steps(run_dir, name="loss") == steps(run_dir, name="transformer.ln_f.bias") == [*range(4)]
    )
    assert steps(run_dir, name="GPT2LMHeadModel.loss") == [4, 5, 6, 7]
    saved = [row for row in matches(run_dir) if row["file"].endswith(".safetensors")]
    assert {(row["step"], row["matches_live"]) for row in saved} == {
        (n, True) for n in (1, 3, 5, 7)
    }
