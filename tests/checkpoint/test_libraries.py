"""Checkpoints as transformers, PEFT and Lightning really write them."""

import pytest
import torch
from safetensors.torch import save_file

from distprobe.checkpoint import load_tensors
from distprobe.format.folder import create_folder
from tests.checkpoint.files import check, held, run_json

transformers = pytest.importorskip("transformers")


def tiny_gpt2():
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 8, "vocab_size": 32}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def problems(capsys, path):
    return [problem["problem"] for problem in run_json(capsys, "verify", path)[1]["problems"]]


def matches(tmp_path, model, path):
    run = create_folder(tmp_path / "run")
    rows, _ = check(run, held(model.state_dict(), label=str(path)))
    return {(row["file"], row["tensor"]): row["matches_live"] for row in rows}


def test_a_trainer_folder_is_sound_and_holds_the_model(tmp_path, capsys):
    model = tiny_gpt2()
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    tokens = torch.arange(8)
    data = [{"input_ids": tokens, "labels": tokens}] * 2
    transformers.Trainer(model, arguments, train_dataset=data).train()
    folder = tmp_path / "checkpoint-1"
    assert {"optimizer.pt", "rng_state.pth", "training_args.bin"} < {
        f.name for f in folder.iterdir()
    }
    assert problems(capsys, folder) == []

    torch.save(model.state_dict(), tmp_path / "plain.pt")
    model.save_pretrained(tmp_path / "sharded", max_shard_size=2000)
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 2
    assert problems(capsys, tmp_path / "sharded") == []
    for other in ("plain.pt", "sharded"):
        assert run_json(capsys, "diff", folder, tmp_path / other)[1]["identical"]
    assert load_tensors(folder).keys() == model.state_dict().keys() - {"lm_head.weight"}
    found = matches(tmp_path, model, folder)
    assert {(file, match) for (file, _), match in found.items()} == {
        ("model.safetensors", True),
        ("optimizer.pt", None),
        ("rng_state.pth", None),
    }


def test_peft_adapters_are_checked_and_map_to_their_own_live_weights(tmp_path, capsys):
    peft = pytest.importorskip("peft")

    def config():
        targets = {"target_modules": ["c_attn"], "modules_to_save": ["ln_f"]}
        return peft.LoraConfig(r=2, fan_in_fan_out=True, use_dora=True, **targets)

    model = peft.get_peft_model(tiny_gpt2(), config())
    model.add_adapter("second", config())
    folder = tmp_path / "adapter"
    model.save_pretrained(folder)
    assert problems(capsys, folder) == ["untrained_adapter"] * 2

    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    model.save_pretrained(folder)
    assert problems(capsys, folder) == []
    assert set(matches(tmp_path, model, folder).values()) == {True}
    model.base_model.model.transformer.h[1].attn.c_attn.lora_B["second"].weight.data[0, 0] += 1
    assert [key for key, match in matches(tmp_path, model, folder).items() if not match] == [
        (
            "second/adapter_model.safetensors",
            "base_model.model.transformer.h.1.attn.c_attn.lora_B.weight",
        )
    ]

    # What FSDP leaves on a rank without the parameters, and what ZeRO-3 does.
    for tensors in ({}, {"base_model.model.c_attn.lora_B.weight": torch.zeros(0)}):
        save_file(tensors, folder / "adapter_model.safetensors")
        assert problems(capsys, folder) == ["empty_adapter"]


def test_a_lightning_checkpoint_is_sound_and_holds_the_inner_model(tmp_path, capsys):
    lightning = pytest.importorskip("lightning")
    omegaconf = pytest.importorskip("omegaconf")

    class Task(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters()
            self.model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))

        def training_step(self, batch, _):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    task = Task(omegaconf.OmegaConf.create({"optim": {"lr": [1, 2]}}))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(default_root_dir=tmp_path, accelerator="cpu", max_steps=1, **quiet)
    trainer.fit(task, torch.utils.data.DataLoader(torch.randn(4, 3), batch_size=4))
    (file,) = tmp_path.rglob("epoch=0-step=1.ckpt")
    assert problems(capsys, file) == []
    save_file(task.model.state_dict(), tmp_path / "inner.safetensors")
    assert run_json(capsys, "diff", file, tmp_path / "inner.safetensors")[1]["identical"]
    for model in (task, task.model):
        found = matches(tmp_path, model, file)
        assert {name for (_, name), match in found.items() if match is not None} == {
            f"state_dict.{name}" for name in task.state_dict()
        }
        assert False not in found.values()
