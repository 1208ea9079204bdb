"""torchtitan's own trainer on a small mixture of experts, changed only as the CPU forces."""

import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.attention import flex_attention

from tests.probe.jobs import attach, whole
from tests.stacks import use_stacks

STEPS, TOKENS, VOCABULARY = 3, 256, 64
CLIP = 0.05


@dataclass(frozen=True)
class Case:
    accumulation: int = 1
    replicate: int = 1
    context: int = 1
    expert: int = 1
    chunked: bool = True


def _attention(q, k, v, *, block_mask, scale, enable_gqa, **_):
    """FlexAttention has no backward pass on the CPU."""
    mask = flex_attention.create_mask(block_mask.mask_mod, 1, 1, q.size(2), k.size(2), "cpu")
    keys = {"scale": scale, "enable_gqa": enable_gqa}
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **keys), None


def _sharding_spec(self, parameter, placement, dim, original=FSDPParam._init_sharding_spec):
    """A later FSDP takes plain tensors on a mesh of several axes, and gathers them as such."""
    if not self.mesh_info.is_spmd_mesh:
        return original(self, parameter, placement, dim)
    mesh = self.mesh_info.spmd_mesh
    placements = [Shard(0) if axis == "ep" else Replicate() for axis in mesh.mesh_dim_names]
    local = self._init_sharding_spec_spmd(
        DTensor.from_local(parameter, mesh, placements), placement, dim
    )
    self._unsharded_dtensor_spec = None
    return local


def prepare():
    """Import torchtitan, with the CPU as its device."""
    use_stacks()
    from torch.distributed import pipelining

    # It imports these from a later torch, for a kind of expert that is not used here.
    pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = object
    # This only words the error that reading a placeholder of its recomputation would raise.
    torch._C._set_storage_data_ptr_access_error_msg = lambda *_: None
    FSDPParam._init_sharding_spec = _sharding_spec
    from torchtitan.tools import utils

    utils.device_type = "cpu"
    utils.get_local_device = lambda: torch.device("cpu")
    utils.device_module = mock.Mock(
        get_device_name=lambda _: "cpu",
        get_device_properties=lambda _: SimpleNamespace(total_memory=2**30),
        memory_stats=lambda _: {},
    )
    from torchtitan.distributed import fsdp
    from torchtitan.models.common.attention import attention

    # A later torch lets single parameters keep their dtype. This model has none that ask to.
    fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn, **keys: MixedPrecisionPolicy(**keys)
    attention.FlexInnerAttention._compiled_flex_attn = _attention
    attention._compiled_create_block_mask = flex_attention.create_block_mask


def _microbatches(dp_rank):
    from torchtitan.components.data.types import TokenizedTrainingMicrobatch

    generator = torch.Generator().manual_seed(dp_rank)
    while True:
        tokens = torch.randint(VOCABULARY // 4, (TOKENS + 1,), generator=generator)
        labels = tokens[1:].clone()
        # Ranks and micro-batches differ in how many tokens count.
        labels[: torch.randint(100, (), generator=generator)] = -100
        yield TokenizedTrainingMicrobatch(
            input=tokens[:-1],
            labels=labels,
            positions=torch.arange(TOKENS),
            padding_mask=torch.zeros(TOKENS, dtype=torch.bool),
            loss_token_counts=(labels >= 0).sum(),
            routing_token_counts=torch.tensor([TOKENS]),
        )


def _model(parallelism):
    from torchtitan.models.qwen3 import flavors

    sp = parallelism.enable_sequence_parallel
    config = flavors._debugmodel_moe("flex", seq_len=TOKENS, parallelism=parallelism)
    config.dim = config.norm.normalized_shape = 16
    config.tok_embeddings.embedding_dim = config.lm_head.in_features = 16
    config.vocab_size = VOCABULARY
    config.tok_embeddings.num_embeddings = config.lm_head.out_features = VOCABULARY
    config.layers = flavors._build_qwen3_moe_layers(
        **{"n_layers": 1, "dim": 16, "n_heads": 2, "n_kv_heads": 2, "head_dim": 8},
        **{"moe_hidden_dim": 16, "num_experts": 4, "top_k": 2, "attn_backend": "flex"},
        rope=flavors.CosSinRoPE.Config(dim=8, max_context_length=TOKENS),
        enable_sp=sp,
        enable_ep=parallelism.expert_parallel_degree > 1,
    )
    config.local_compile_regions = []
    return config


def build(case, folder):
    from torchtitan.components import loss, optim
    from torchtitan.config import DebugConfig, TrainingConfig, transform
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models.common.attention import attention, cp_attention
    from torchtitan.observability.metrics import MetricsProcessor
    from torchtitan.trainer import Trainer

    parallelism = ParallelismConfig(
        data_parallel_replicate_degree=case.replicate,
        expert_parallel_degree=case.expert,
    )
    entropy = loss.CrossEntropyLoss.Config(global_vocab_size=VOCABULARY)
    dp_size = dist.get_world_size() // case.context
    config = Trainer.Config(
        model=_model(parallelism),
        loss=loss.ChunkedLossWrapper.Config(loss_fn=entropy) if case.chunked else entropy,
        optim=optim.Optim.Config(
            optimizer=optim.OptimizersContainer.Config(
                optimizers=[optim.AdamW.Config(pattern=".*", lr=1e-2)]
            ),
            lr_scheduler=optim.LRSchedulersContainer.Config(warmup_steps=2),
            max_norm=CLIP,
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=TOKENS,
            num_tokens_per_train_step=TOKENS * dp_size * case.accumulation,
            max_context_length=TOKENS,
            steps=STEPS,
            disable_cuda_graphs=True,
        ),
        parallelism=parallelism,
        metrics=MetricsProcessor.Config(log_freq=1),
        debug=DebugConfig(seed=0, enable_structured_logging=False),
        dump_folder=str(folder),
    )
    if case.context > 1:
        config.parallelism.context_parallel_degree = case.context
        swap = {attention.FlexInnerAttention: cp_attention.AllGatherKVFlexInnerAttention}
        split = transform.ContextParallelTransform(inner_attention_map=swap)
        config = transform.apply_transforms(config, [split])
    # The job makes its own tokens.
    config.tokenizer = mock.Mock()
    config.dataloader = mock.Mock(max_num_documents=None)
    config.dataloader.build = lambda dp_rank, **_: _microbatches(dp_rank)
    with mock.patch.object(Trainer.Config, "to_dict"):
        trainer = config.build()
    for module in trainer.engine.model_parts[0].modules():
        if isinstance(module, FSDPModule):
            # Gloo cannot multiply as it sums, even by 1.
            module.set_force_sum_reduction_for_comms(True)
    return trainer


def train(trainer):
    """What it prints at each step, with the step's whole tensors by kind and slot, and name."""
    (model,) = trainer.engine.model_parts
    (optimizer,) = trainer.engine.optim.optimizers
    steps, tensors = [], {}

    def gather(kind, slot, read):
        named = model.named_parameters()
        tensors[kind, slot] = {name: whole(read(parameter)) for name, parameter in named}

    def update(loss, original=trainer.engine.optim._run_update):
        gather("param", "", lambda p: p)
        gather("unclipped_grad", "", lambda p: p.grad)
        return original(loss)

    def log(step, loss, _, norm, extra_metrics):
        gather("grad", "", lambda p: p.grad)
        gather("optimizer_state", "exp_avg", lambda p: optimizer.state[p]["exp_avg"])
        (rate,) = (value for key, value in extra_metrics.items() if key.startswith("lr"))
        steps.append({"step": step, "loss": loss, "norm": norm, "lr": rate, "tensors": {**tensors}})

    trainer.engine.optim._run_update, trainer.metrics_processor.log = update, log
    with (
        mock.patch("torchtitan.trainer.time.sleep"),
        mock.patch("torchtitan.trainer.dist_utils.set_pg_timeouts"),
    ):
        trainer.train()
    return steps


def run(case, folder, run_dir):
    with (
        warnings.catch_warnings(record=True) as caught,
        attach(None, None, run_dir) if run_dir else nullcontext(),
    ):
        warnings.simplefilter("always")
        steps = train(build(case, folder))
    return steps, [str(w.message) for w in caught if "distprobe" in str(w.message)]
