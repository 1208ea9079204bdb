"""Megatron-Core's GPT, DDP, optimizers and schedules, with its CUDA calls sent to the CPU."""

import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from tests.probe.jobs import attach
from tests.stacks import use_stacks

STEPS, LENGTH, BATCH, VOCABULARY = 3, 8, 2, 32
# The step at which a job under fp16 is given a loss that overflows.
SKIPPED = 1
CLIP = 0.05
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Case:
    world_size: int = 2
    precision: str = "fp32"
    accumulation: int = 3
    distributed: bool = True
    overlap: bool = False
    tensor: int = 1
    sequence: bool = False
    pipeline: int = 1
    expert: int = 1
    n_experts: int | None = None
    per_token: bool = False


def _on_cpu(make):
    def made(*args, **keys):
        return make(*args, **keys | ({"device": "cpu"} if keys.get("device") == "cuda" else {}))

    return made


def prepare():
    use_stacks()
    for name in ("tensor", "zeros", "ones"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    name_of = torch.Tensor.type
    torch.Tensor.type = lambda tensor, *dtype: (
        name_of(tensor, *dtype) if dtype else name_of(tensor).replace("torch.", "torch.cuda.")
    )
    # Its small fused functions would each be compiled.
    torch._dynamo.config.disable = True
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer.moe import moe_utils

    # Its router looks this up even where Transformer Engine is absent.
    moe_utils.te_general_gemm = None
    CudaRNGStatesTracker.fork = lambda *_, **__: nullcontext()


class Norm(torch.nn.LayerNorm):
    """Megatron's fallback for Apex's LayerNorm refuses sequence parallelism."""

    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps)
        for parameter in self.parameters():
            parameter.sequence_parallel = config.sequence_parallel


def build(case):
    from megatron.core import distributed, optimizer, parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        case.tensor, case.pipeline, expert_model_parallel_size=case.expert
    )
    torch.manual_seed(0)
    dtype = DTYPES[case.precision]
    precision = {"fp16": case.precision == "fp16", "bf16": case.precision == "bf16"}
    config = TransformerConfig(
        **{"num_layers": case.pipeline, "hidden_size": 12, "num_attention_heads": 2},
        **{"hidden_dropout": 0.0, "attention_dropout": 0.0, "use_cpu_initialization": True},
        **{"params_dtype": dtype, "pipeline_dtype": dtype, **precision},
        tensor_model_parallel_size=case.tensor,
        sequence_parallel=case.sequence,
        pipeline_model_parallel_size=case.pipeline,
        expert_model_parallel_size=case.expert,
        num_moe_experts=case.n_experts,
        add_bias_linear=not case.n_experts,
        gated_linear_unit=True,
        calculate_per_token_loss=case.per_token,
        finalize_model_grads_func=distributed.finalize_model_grads,
    )
    block = get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    block.layer_norm = Norm
    for layer in block.layer_specs:
        layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
    gpt = GPTModel(
        *(config, block, VOCABULARY, LENGTH),
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=True,
    )
    ddp_config = distributed.DistributedDataParallelConfig(
        use_distributed_optimizer=case.distributed,
        overlap_grad_reduce=case.overlap,
        overlap_param_gather=case.overlap,
        grad_reduce_in_fp32=case.precision == "bf16",
        bucket_size=500,
    )
    inner = gpt if case.precision == "fp32" else Float16Module(config, gpt)
    model = distributed.DistributedDataParallel(config, ddp_config, inner)
    settings = optimizer.OptimizerConfig(
        **{"lr": 1e-2, "clip_grad": CLIP, "initial_loss_scale": 64.0, "hysteresis": 1},
        **{"params_dtype": dtype, "use_distributed_optimizer": case.distributed, **precision},
    )
    chain = optimizer.get_megatron_optimizer(settings, [model])
    config.grad_scale_func = chain.scale_loss
    config.no_sync_func = model.no_sync if case.overlap else None
    return gpt, model, chain


def _forward(case, factor, batches, model):
    tokens = next(batches)
    mask = torch.ones(LENGTH, LENGTH).triu(1).bool()[None, None]
    positions = torch.arange(LENGTH).expand(BATCH, LENGTH)

    def loss_of(losses):
        counted = losses.float()[tokens > 1] * factor
        report = {"sum": counted.sum().item(), "n": counted.numel()}
        return counted.sum(), torch.tensor(counted.numel(), dtype=torch.int), report

    return model(tokens, positions, mask, labels=tokens), loss_of


def _over_ranks(chain, parameter, case, read):
    """What `read(member, master, slice)` gives on the data-parallel ranks, put together."""
    for member in chain.chained_optimizers:
        if not case.distributed:
            master = getattr(parameter, "main_param", parameter)
            if any(master is own for own in member.get_parameters()):
                return read(member, master, slice(None)).float().view(parameter.shape).clone()
        elif any(parameter in buffer.param_index_map for buffer in member.buffers):
            # Adding -0.0 changes no value, not even the sign of a gradient that underflowed.
            total = torch.full((parameter.numel(),), -0.0)
            if parameter in member.model_param_gbuf_map:
                own = member._get_model_param_range_map(parameter)["param"]
                master = member._get_main_param_and_optimizer_states(parameter)["param"]
                total[own.start : own.end] = read(member, master, slice(own.start, own.end))
            dist.all_reduce(total, group=member.data_parallel_group)
            return total.view(parameter.shape)


def _whole(chain, gpt, case, read):
    """Each parameter's `read(parameter, member, master, slice)`, over all of its ranks."""
    from megatron.core import parallel_state

    found = {}
    for name, p in gpt.named_parameters():
        found[name] = own = _over_ranks(chain, p, case, partial(read, p))
        if case.tensor > 1 and getattr(p, "tensor_model_parallel", False):
            parts = [torch.empty_like(own) for _ in range(case.tensor)]
            dist.all_gather(parts, own, group=parallel_state.get_tensor_model_parallel_group())
            pieces = [part.chunk(p.partition_stride, p.partition_dim) for part in parts]
            found[name] = torch.cat(sum(zip(*pieces, strict=True), ()), p.partition_dim)
        if ".experts." in name:
            parts = [torch.empty_like(found[name]) for _ in range(case.expert)]
            experts = parallel_state.get_expert_model_parallel_group()
            dist.all_gather(parts, found[name], group=experts)
            found[name] = torch.cat(parts)
    return found


def train(case, gpt, model, chain):
    """What Megatron reports of each step, with its tensors by kind and slot, and then by name."""
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import get_forward_backward_func

    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    batches = iter(lambda: [torch.randint(8, (BATCH, LENGTH), generator=generator)], None)
    gather, steps = partial(_whole, chain, gpt, case), []
    for step in range(STEPS):
        for group in chain.param_groups:
            group["lr"] = rate = 1e-2 / (1 + step)
        model.zero_grad_buffer()
        chain.zero_grad()
        scale = chain.get_loss_scale().item()
        overflows = case.precision == "fp16" and step == SKIPPED
        losses = get_forward_backward_func()(
            forward_step_func=partial(_forward, case, 1e6 if overflows else 1.0),
            data_iterator=(batch for (batch,) in batches),
            model=[model],
            num_microbatches=case.accumulation,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
            forward_only=False,
        )
        gradients = gather(lambda p, _, __, own: p.main_grad.view(-1)[own])
        tensors = {
            ("param", ""): gather(lambda p, _, __, own: p.detach().view(-1)[own]),
            ("unclipped_grad", ""): {name: value / scale for name, value in gradients.items()},
        }
        applied, norm, _ = chain.step()
        if applied:
            tensors["grad", ""] = gather(lambda p, _, master, __: master.grad)
        tensors["optimizer_state", "exp_avg"] = gather(
            lambda p, member, master, _: member.optimizer.state[master]["exp_avg"]
        )
        report = {"losses": losses, "lr": rate, "scale": scale, "applied": applied}
        steps.append(report | {"norm": float(norm or 0), "tensors": tensors})
    return steps


def run(case, run_dir, by_hand):
    """The steps' reports, and distprobe's warnings. `by_hand`: `attach` is given the model."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if by_hand:
            gpt, model, chain = build(case)
            with attach(model, chain, run_dir):
                steps = train(case, gpt, model, chain)
        else:
            with attach(None, None, run_dir) if run_dir else nullcontext():
                steps = train(case, *build(case))
    return steps, [str(w.message) for w in caught if "distprobe" in str(w.message)]
