"""Jobs under DeepSpeed, and what DeepSpeed itself says of each of their steps."""

import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from tests.probe.jobs import Toy, attach, batch

STEPS = 3
# The step at which a job under fp16 is given a batch that overflows.
SKIPPED = 1
CLIP = 0.02
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Case:
    stage: int
    precision: str = "fp32"
    accumulation: int = 1
    world_size: int = 2
    # One of offload, fused and fp32_grads.
    variant: str = ""

    def __str__(self):
        parts = (f"zero{self.stage}", self.precision, f"by{self.accumulation}", self.variant)
        return "-".join(filter(None, (*parts, f"on{self.world_size}")))

    def config(self):
        # Small buckets, and sub-groups that cut ZeRO 3's parameter groups in several.
        zero = {"stage": self.stage, "reduce_bucket_size": 1000, "sub_group_size": 100}
        zero |= {"allgather_bucket_size": 1000, "stage3_param_persistence_threshold": 10}
        if self.variant == "offload":
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
            if self.stage == 3:
                zero["offload_param"] = {"device": "cpu", "pin_memory": False}
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_clipping": CLIP,
            "zero_optimization": zero,
            "zero_force_ds_cpu_optimizer": False,
            "bf16": {"enabled": self.precision == "bf16"},
            "fp16": {"enabled": self.precision == "fp16", "initial_scale_power": 8},
        }
        config["fp16"]["hysteresis"] = 1
        if self.variant == "fp32_grads":
            config["data_types"] = {"grad_accum_dtype": "fp32"}
        return config


@dataclass
class Reported:
    """One step. Tensors are whole, and listed by kind and slot, and then by name."""

    number: int
    rates: list[float]
    scale: float | None
    loss: float = 0.0
    norm: float | None = None
    skipped: bool = False
    tensors: dict = field(default_factory=dict)
    final: dict = field(default_factory=dict)


def import_deepspeed():
    """DeepSpeed, without its compiled all-reduce, and with fp16 on any processor."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.utils.logger.setLevel("ERROR")
    return deepspeed


def two_groups(model):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "lr": 3e-3},
    ]
    return torch.optim.AdamW(groups, lr=1e-2)


def build(case):
    deepspeed = import_deepspeed()
    # DeepSpeed flattens each group for its fused Adam, which it would have to compile.
    deepspeed.runtime.engine.FusedAdam = (
        torch.optim.AdamW if case.variant == "fused" else type(None)
    )
    model = Toy(depth=1)
    optimizer = two_groups(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=case.config()
    )
    if case.precision == "fp16" and case.stage == 0:
        # Without ZeRO, the unfused optimizer ignores initial_scale_power.
        engine.optimizer.loss_scale_config.cur_scale = 256.0
    return engine


def _weights(engine):
    from deepspeed.runtime.zero import GatheredParameters

    with GatheredParameters(list(engine.module.parameters())):
        return {name: p.detach().clone() for name, p in engine.module.named_parameters()}


def _gradients(engine, case, scale):
    from deepspeed.utils import safe_get_full_grad

    read = safe_get_full_grad if case.stage else lambda p: p.grad
    return {name: read(p).float() / (scale or 1) for name, p in engine.module.named_parameters()}


def _state(engine, case, slot):
    from deepspeed.utils import safe_get_full_optimizer_state

    named = dict(engine.module.named_parameters())
    if case.stage in (1, 2):
        # DeepSpeed maps state to parameters when only its first group has any.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    if case.stage:
        return {name: safe_get_full_optimizer_state(p, slot).clone() for name, p in named.items()}
    inner, names = engine.basic_optimizer, {id(p): name for name, p in named.items()}
    groups = getattr(engine.optimizer, "fp16_groups", [g["params"] for g in inner.param_groups])
    found = {}
    for parameters, group in zip(groups, inner.param_groups, strict=True):
        flat = torch.cat([inner.state[master][slot].flatten() for master in group["params"]])
        for p, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
            found[names[id(p)]] = part.view(p.shape)
    return found


def train(engine, case, poisoned=None, gather=False):
    """With `gather`, each report has the step's tensors. The last always has the final weights."""
    steps = []
    for step in range(STEPS):
        scale = engine.optimizer.loss_scale if case.precision == "fp16" else None
        report = Reported(engine.global_steps, engine.get_lr(), scale)
        if gather:
            report.tensors["param", ""] = _weights(engine)
        for part in range(case.accumulation):
            x = batch(10 * step + part, dist.get_rank()).to(DTYPES[case.precision])
            loss = engine(x).float().square().mean()
            if case.precision == "fp16" and step == SKIPPED:
                loss = loss * 1e6
            engine.backward(loss * float("nan") if step == poisoned else loss)
            report.loss += loss.item() / case.accumulation
            if gather and engine.is_gradient_accumulation_boundary():
                report.tensors["unclipped_grad", ""] = _gradients(engine, case, scale)
            engine.step()
        report.skipped = not engine.was_step_applied()
        if (norm := engine.get_global_grad_norm()) is not None:
            report.norm = float(norm)
        if gather and step in (SKIPPED, STEPS - 1):
            for slot in ("exp_avg", "exp_avg_sq"):
                report.tensors["optimizer_state", slot] = _state(engine, case, slot)
        steps.append(report)
    steps[-1].final = _weights(engine)
    return steps


def run(case, run_dir):
    """The steps' reports, and distprobe's warnings."""
    with (
        warnings.catch_warnings(record=True) as caught,
        attach(None, None, run_dir) if run_dir else nullcontext(),
    ):
        warnings.simplefilter("always")
        steps = train(build(case), case, gather=run_dir is not None)
    return steps, [str(w.message) for w in caught if "distprobe" in str(w.message)]
