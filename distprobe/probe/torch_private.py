"""Every use of a private torch name. The tests check each against the installed torch."""

import pickle
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.hooks import RemovableHandle

_NO_CONTEXT = nullcontext()
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def loaded(module: str, name: str) -> Any:
    """A class for `isinstance`, without importing it: nothing is an instance of one not loaded."""
    return getattr(sys.modules.get(module), name, ())


# Autograd and dispatch


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def in_autograd_function() -> bool:
    """Whether gradients are off because of a custom Function, as in reentrant checkpointing."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when this backward ends, after the reductions that DDP and FSDP queue."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def when_graph_is_done(callback: Callable[[], None]) -> None:
    """Call back once this backward has run its last node, before callbacks queued later."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def compiles_backward() -> bool:
    """Whether compiled autograd is on, which would trace a hook on a node."""
    return bool(loaded("torch._dynamo.compiled_autograd", "compiled_autograd_enabled"))


def unobserved() -> AbstractContextManager[Any]:
    """Hide our operations from dispatch modes: selective checkpointing would replay them."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else _NO_CONTEXT


class Quiet:
    """`unobserved` and `torch.no_grad` together, in a fifth of their time."""

    __slots__ = ("_grad", "_modes")

    def __enter__(self) -> None:
        self._grad, self._modes = torch.is_grad_enabled(), unobserved()
        if self._modes is not _NO_CONTEXT:
            self._modes.__enter__()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        torch._C._set_grad_enabled(self._grad)
        if self._modes is not _NO_CONTEXT:
            self._modes.__exit__(*error)


def view_of(tensor: Tensor) -> Tensor:
    """`tensor.detach()`, unobserved. It shares the tensor's memory and its version counter."""
    with unobserved():
        return tensor.detach()


def saved_by(node: Any) -> dict[str, Any] | None:
    """What an autograd node has saved, by argument, or None if reading it would run a hook.

    Under activation checkpointing, such a hook reruns the forward pass.
    """
    names = [name for name in vars(type(node)) if name.startswith(("_saved_", "_raw_saved_"))]
    if any(getattr(node, name).unpack_hook for name in names if name.startswith("_raw")):
        return None
    return {name[7:]: getattr(node, name) for name in names if name.startswith("_saved_")}


def shape_before(node: Any) -> tuple[int, ...] | None:
    """For the node of a view or reshape, the shape of the tensor that it was given."""
    return getattr(node, "_saved_self_sym_sizes", None)


def negated(tensors: list[Tensor]) -> list[Tensor]:
    """A copy of each tensor with its sign turned. On a GPU, many share one launch."""
    return list(torch._foreach_neg(tensors)) if tensors else []


def add_in_place(targets: list[Tensor], terms: list[Tensor]) -> None:
    torch._foreach_add_(targets, terms)


def write_mark(tensor: Tensor) -> tuple[int, int, int] | None:
    """What changes if the tensor is written to or freed, or its device turns to another stream."""
    index = tensor.get_device()
    stream = torch._C._cuda_getCurrentRawStream(index) if index >= 0 and tensor.is_cuda else 0
    try:
        return tensor._version, tensor.data_ptr(), stream
    except RuntimeError:
        # An inference tensor has no version, and a sparse one no address.
        return None


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def is_transformed() -> bool:
    """Whether tensors here may be functorch's wrappers, which have no storage."""
    return bool(torch._C._are_functorch_transforms_active())


def is_fake(tensor: Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor)


def is_tracing() -> bool:
    """Whether torch.export, torch.jit.trace or torch.fx is running the model to record it."""
    fx = torch.fx._symbolic_trace._is_fx_tracing_flag
    return bool(fx or torch.compiler.is_exporting() or torch.jit.is_tracing())


def is_plain(tensor: Any) -> bool:
    """Whether this is a dense tensor with values of its own, and of no subclass."""
    if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
        return False
    odd = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return not odd and tensor.layout == torch.strided


def saved_tensor(node: Any, name: str) -> Tensor | None:
    """A plain tensor that an autograd node keeps, unless a hook has packed it.

    Unpacking one would rerun a checkpointed forward, or fetch an offloaded tensor.
    """
    with suppress(AttributeError, RuntimeError):
        if getattr(node, f"_raw_saved_{name}").unpack_hook is None:
            tensor = getattr(node, f"_saved_{name}")
            return tensor.detach() if is_plain(tensor) else None
    return None


def node_setting(node: Any, name: str) -> int:
    """An integer or flag that an autograd node keeps, or 0. torch gives them unsigned."""
    value = int(getattr(node, f"_saved_{name}", 0))
    return value - 2**64 if value >= 2**63 else value


def output_shape(node: Any) -> list[int] | None:
    """The shape of what an autograd node's operation returned."""
    with suppress(AttributeError, IndexError, RuntimeError):
        return list(map(int, node._input_metadata[0].shape))
    return None


def last_rates(scheduler: Any) -> list[Any]:
    return list(getattr(scheduler, "_last_lr", ()))


# Hooks on parameters


def holds_hook(tensor: Tensor, handle: RemovableHandle) -> bool:
    return handle.id in (tensor._backward_hooks or ())


def has_gradient_hooks(tensor: Tensor) -> bool:
    return tensor._backward_hooks is not None


def has_accumulation_hooks(tensor: Any) -> bool:
    return bool(getattr(tensor, "_post_accumulate_grad_hooks", None))


def node_has_hooks() -> bool:
    """Whether Python code may run after the autograd node that is running now."""
    if (node := torch._C._current_autograd_node()) is None:
        return True
    # A node keeps all such hooks in one table, which only the handle of one of them leads to.
    with node.register_hook(lambda *_: None) as handle:
        return len(handle.hooks_dict_ref() or ()) > 1


def drop_empty_hooks(tensor: Any) -> None:
    if isinstance(tensor, nn.Parameter) and not tensor._backward_hooks:
        tensor._backward_hooks = None


# Modules

BatchNorm = nn.modules.batchnorm._BatchNorm
_own_hook_ids: set[int] = set()
_HOOK_DICTS = (
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
)


def _others(table: "weakref.ref[Any]") -> "OrderedDict[int, Any]":
    hooks = table() or {}
    return OrderedDict(item for item in hooks.items() if item[0] not in _own_hook_ids)


def _reduce_others(table: "weakref.ref[Any]", protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter(_others(table).items())


def _values_of_others(table: "weakref.ref[Any]") -> Any:
    return _others(table).values()


class HiddenHook:
    """Hides one of our module hooks from all but the module's call. It holds no module alive.

    A call goes through the `items()` of the module's tables of hooks. Pickle and deepcopy ask a
    table for `__reduce_ex__`, and `torch.jit.script` and quantisation copy its `values()`.
    """

    def __init__(self, module: nn.Module, handle: RemovableHandle) -> None:
        self.handle = handle
        _own_hook_ids.add(handle.id)
        tables = (getattr(module, name) for name in _HOOK_DICTS)
        self._tables = [weakref.ref(hooks) for hooks in tables if handle.id in hooks]
        for table in self._tables:
            vars(table()).update(
                __reduce_ex__=partial(_reduce_others, table),
                values=partial(_values_of_others, table),
            )

    def is_in_place(self) -> bool:
        return self.handle.id in (self.handle.hooks_dict_ref() or ())

    def remove(self) -> None:
        self.handle.remove()
        _own_hook_ids.discard(self.handle.id)
        for table in self._tables:
            if (hooks := table()) is not None and _own_hook_ids.isdisjoint(hooks):
                for name in ("__reduce_ex__", "values"):
                    vars(hooks).pop(name, None)


def has_own_hooks(module: nn.Module) -> bool:
    tables = (getattr(part, name) for part in module.modules() for name in _HOOK_DICTS)
    return not all(map(_own_hook_ids.isdisjoint, tables))


def graphed_callables_hook_check() -> tuple[Any, str, Callable[..., int]]:
    """What to `patch` so that make_graphed_callables, which refuses any hook, sees none of ours.

    A job may have imported that function by name already. So it is `len` that is replaced, and only
    for the module that defines the function.
    """

    def others(original: Callable[[Any], int], sized: Any) -> int:
        is_hooks = isinstance(sized, OrderedDict)
        return original(sized.keys() - _own_hook_ids if is_hooks else sized)

    vars(torch.cuda.graphs).setdefault("len", len)
    return torch.cuda.graphs, "len", others


class _Unseen(OrderedDict[int, Any]):
    """Hooks that run as usual, but that the checks in torch's transformer.py take for none."""

    def __len__(self) -> int:
        return (
            0 if sys._getframe(1).f_globals is vars(nn.modules.transformer) else super().__len__()
        )


def hide_from_fast_path(layer: nn.Module) -> Callable[[], None]:
    """Hide our hooks in a TransformerEncoderLayer. Returns the function that undoes this."""
    hidden = [
        (vars(module), name, hooks)
        for module in layer.modules()
        for name in ("_forward_hooks", "_forward_pre_hooks")
        if (hooks := getattr(module, name)) and _own_hook_ids.issuperset(hooks)
    ]
    for attributes, name, hooks in hidden:
        attributes[name] = _Unseen(hooks)

    def restore() -> None:
        for attributes, name, hooks in hidden:
            attributes[name] = hooks

    return restore


def is_prehooked(module: nn.Module) -> bool:
    """Whether the job has a forward pre-hook on it."""
    return not _own_hook_ids.issuperset(getattr(module, "_forward_pre_hooks", ()))


def has_backward_hooks(modules: Iterable[nn.Module]) -> bool:
    """Whether the job has a backward hook on one of them, or on all modules."""
    everywhere = nn.modules.module
    if everywhere._global_backward_hooks or everywhere._global_backward_pre_hooks:
        return True
    return any(module._backward_hooks or module._backward_pre_hooks for module in modules)


def pre_hooks(module: nn.Module) -> list[Any]:
    return [hook for _, hook in module._forward_pre_hooks.items()]


def kwargs_of_call(hook_frame: FrameType) -> dict[str, Any]:
    """The keyword arguments of the module call that ran a global pre-hook, which is not told."""
    return dict(hook_frame.f_back.f_locals.get("kwargs", {})) if hook_frame.f_back else {}


def is_built(module: nn.Module) -> bool:
    """Whether `nn.Module.__init__` has run."""
    return "_modules" in vars(module)


def children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, child) for name, child in module._modules.items() if child is not None)


def _as_dict(table: Any) -> dict[str, Any]:
    """A TorchScript module's tables are views of its C++ object, and no dicts."""
    return table if isinstance(table, dict) else dict(table.items())


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return _as_dict(module._parameters)


def own_tensor(module: nn.Module, name: str, is_buffer: bool) -> Any:
    table = module._buffers if is_buffer else module._parameters
    return table[name] if name in table else None  # noqa: SIM401, since TorchScript's has no get


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return _as_dict(module._buffers)


def structure(modules: Iterable[nn.Module], with_tensors: bool) -> list[Any]:
    """A list that changes when a child, parameter or buffer of `modules` comes, goes or is cast."""
    found: list[Any] = []
    for module in modules:
        for name, child in module._modules.items():
            found += (name, id(child))
        for name, tensor in module._parameters.items():
            if tensor is not None:
                found += (name, id(tensor), tensor.dtype) if with_tensors else (name,)
        for name, buffer in module._buffers.items():
            if buffer is not None:
                found.append(name)
    return found


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


# torch.compile


def is_compiled(module: nn.Module) -> bool:
    wrapper = loaded("torch._dynamo.eval_frame", "OptimizedModule")
    return isinstance(module, wrapper) or module._compiled_call_impl is not None


def has_compiled() -> bool:
    """Whether torch.compile has traced anything in this process."""
    return bool(loaded("torch._dynamo.convert_frame", "FRAME_COUNTER"))


def is_exporting() -> bool:
    """The public function is always true while torch 2.8 compiles. Its flag is gone by 2.16."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Keep `function` and its callees from being compiled on their own. It can still be inlined."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def skip_own_frame(function: Any) -> None:
    """Keep `function` from being compiled on its own, and leave its callees as they are."""
    frames = torch._C._dynamo.eval_frame
    actions = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*actions))


def keep_in_order(operator: Any) -> None:
    """Give a custom operator an effect, so that the compiler neither drops nor reorders it."""
    from torch._higher_order_ops import effects

    effects._register_effectful_op(operator, effects._EffectType.ORDERED)


def on_compile_start(callback: Callable[..., None]) -> Callable[[], None]:
    """Call back before torch.compile traces a frame. Returns the function that undoes this."""
    from torch._dynamo.callback import callback_handler

    callbacks = callback_handler.start_callbacks
    callbacks.append(callback)
    return lambda: callbacks.remove(callback) if callback in callbacks else None


# GradScaler


def current_scale(scaler: Any) -> Tensor | None:
    return scaler._scale if scaler.is_enabled() else None


def has_unscaled(scaler: Any, optimizer: Any) -> bool:
    state = scaler._per_optimizer_states.get(id(optimizer))
    # After a step that it skipped, the scaler has unscaled the gradients as well.
    return state is not None and state["stage"].name != "READY"


# torch.distributed


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def flight_recorder_entries(nccl: bool) -> list[dict[str, Any]]:
    """This process's recent collectives, oldest first. Only this form of the dump has stacks."""
    module = getattr(torch._C, "_distributed_c10d", None)
    names = ["_dump_fr_trace", *["_dump_nccl_trace"] * nccl]
    dumps = [getattr(module, name)(True, True, False) for name in names if hasattr(module, name)]
    entries = [entry for dump in dumps for entry in pickle.loads(dump).get("entries", ())]
    return sorted(entries, key=lambda entry: entry["time_created_ns"])


def _groups() -> dict[Any, str]:
    world = loaded("torch.distributed.distributed_c10d", "_world")
    return dict(world.pg_names) if world else {}


def group_ranks() -> dict[str, list[int]]:
    """The global ranks in each of this rank's process groups, by the group's name."""
    world = loaded("torch.distributed.distributed_c10d", "_world")
    return {name: list(world.pg_group_ranks.get(group, ())) for group, name in _groups().items()}


def group_timeouts() -> list[float]:
    """The seconds after which a collective fails, for each group and backend that says so."""
    timeouts = []
    for group in _groups():
        with suppress(AttributeError, RuntimeError):
            timeouts += [group._get_backend(each).options._timeout for each in group._device_types]
    return [timeout.total_seconds() for timeout in timeouts if timeout]


def reduced_parameters(ddp: Any) -> list[Tensor]:
    """The parameters that DDP reduces, in the order in which its errors number them."""
    return [parameter for parameter in ddp._module_parameters if parameter.requires_grad]


def module_of_frame(frame: FrameType) -> Any:
    """The module that this frame calls, if it is the frame of a module's call."""
    return frame.f_locals.get("self") if frame.f_code.co_name == "_call_impl" else None


def local_tensor(dtensor: Any) -> Tensor:
    """`to_local()` without its autograd Function."""
    return dtensor._local_tensor


def awaited(tensor: Tensor) -> Tensor:
    """The plain result of a functional collective, which the job has issued already."""
    pending = loaded("torch.distributed._functional_collectives", "AsyncCollectiveTensor")
    return tensor.trigger_wait() if isinstance(tensor, pending) else tensor


def split_factor(placement: Any) -> int:
    """Into how many parts a `_StridedShard` cuts its dimension before sharding each."""
    return int(getattr(placement, "split_factor", 1))


def called_from(*functions: str) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name not in functions:
        frame = frame.f_back
    return frame is not None


def callers() -> list[Any]:
    """The modules and pipeline stages whose calls are on the stack."""
    found, frame = [], sys._getframe().f_back
    while frame is not None:
        if frame.f_code.co_name in ("_call_impl", "forward_maybe_with_nosync"):
            found.append(frame.f_locals.get("self"))
        frame = frame.f_back
    return found


def in_state_initialisation() -> bool:
    """Whether distributed checkpointing is stepping an optimizer just to create its state."""
    return called_from("_init_optim_state")


def reduces_later(stage: Any) -> bool:
    """Whether this pipeline stage reduces its gradients after its last backward pass returns."""
    return hasattr(stage, "perform_reduce_grad")


def pipeline_stage_class() -> Any:
    return loaded("torch.distributed.pipelining.stage", "_PipelineStageBase")


def _is_alive(proxy: Any) -> bool:
    try:
        return proxy.__class__ is not None
    except ReferenceError:
        return False


@dataclass(frozen=True, eq=False)
class Fsdp2Parameter:
    """A parameter under `fully_shard`, whose module holds it sharded or whole by turns."""

    # Weak proxies of FSDP's objects for the parameter and for its group.
    state: Any
    unit: Any

    def is_alive(self) -> bool:
        return _is_alive(self.state)

    def optimized(self) -> Tensor:
        return self.state.sharded_param

    def leaf(self) -> Tensor | None:
        return getattr(self.state, "_unsharded_param", None)

    def places(self) -> list[tuple[nn.Module, str]]:
        """Its module and attribute, and those of the parameters tied to it."""
        info = self.state._module_info
        tied = zip(info.shared_modules, info.shared_param_names, strict=True)
        return [(info.module, info.param_name), *tied]

    def data_parallel_mesh(self) -> Any:
        return self.state.mesh_info.mesh

    def compute_dtype(self) -> torch.dtype | None:
        # Later releases keep a policy for each parameter, earlier ones for each group.
        holder = self.state if hasattr(self.state, "mp_policy") else self.unit
        return holder.mp_policy.param_dtype

    def divide_factor(self) -> float | None:
        return getattr(self.unit, "gradient_divide_factor", None)

    def reduces(self) -> bool:
        return bool(self.unit.reduce_grads and self.unit.all_reduce_grads)


def fsdp2_parameters(module: nn.Module) -> list[Fsdp2Parameter]:
    """The parameters that `fully_shard(module)` took."""
    if not isinstance(module, loaded("torch.distributed.fsdp", "FSDPModule")):
        return []
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    if groups is None:
        groups = [state._fsdp_param_group]
    return [
        Fsdp2Parameter(weakref.proxy(p), weakref.proxy(group))
        for group in groups
        if group
        for p in group.fsdp_params
    ]


@dataclass(frozen=True, eq=False)
class Fsdp1Parameter:
    """One of the parameters that FullyShardedDataParallel flattens into a single tensor."""

    # A weak proxy of the FullyShardedDataParallel.
    unit: Any
    index: int

    def is_alive(self) -> bool:
        return _is_alive(self.unit)

    def leaf(self) -> Tensor:
        return self._flat

    @property
    def _flat(self) -> Any:
        return self.unit._handle.flat_param

    def places(self) -> list[tuple[nn.Module, str]]:
        """Its module and attribute, and those of the parameters tied to it."""
        info = self._flat._param_infos[self.index]
        tied = [
            (shared.module, shared.param_name)
            for shared in self._flat._shared_param_infos
            if shared.prim_module is info.module and shared.prim_param_name == info.param_name
        ]
        return [(info.module, info.param_name), *tied]

    def shape(self) -> tuple[int, ...]:
        return tuple(self._flat._shapes[self.index])

    def span(self) -> tuple[int, int]:
        """The start and length of this rank's part of the flattened parameter."""
        info = self._flat._shard_param_infos[self.index]
        return (info.intra_param_start_idx, info.numel_in_shard) if info.in_shard else (0, 0)

    def optimized(self) -> Tensor:
        """What an optimizer holds for it."""
        return self._flat if self._flat._params is None else self._flat._params[self.index]

    def cut(self, tensor: Tensor) -> Tensor | None:
        """Its part of a tensor shaped like the flat shard, or None if `tensor` is not."""
        if tensor.shape != self._flat._sharded_size:
            return None
        start = self._flat._shard_param_infos[self.index].offset_in_shard or 0
        return tensor.detach()[start : start + self.span()[1]]

    def value(self) -> Tensor | None:
        return self.cut(getattr(self._flat, "_local_shard", self._flat))

    def gradient(self) -> Tensor | None:
        missing = self._flat._is_grad_none_mask
        gradient = None if missing and missing[self.index] else self.unit._handle.sharded_grad
        return None if gradient is None else self.cut(gradient)

    def groups(self) -> tuple[Any, Any]:
        """The process groups that shard it and that replicate it. Either may be None."""
        if not self.unit._handle.uses_sharded_strategy:
            return None, self.unit.process_group
        return self.unit.process_group, getattr(self.unit, "_inter_node_pg", None)

    def compute_dtype(self) -> torch.dtype | None:
        return self.unit.mixed_precision.param_dtype

    def reduces(self) -> bool:
        return bool(self.unit._sync_gradients)


def fsdp1_parameters(module: nn.Module) -> list[Fsdp1Parameter]:
    """The parameters that `FullyShardedDataParallel(...)` took, if `module` is one."""
    if not isinstance(module, loaded("torch.distributed.fsdp", "FullyShardedDataParallel")):
        return []
    handle: Any = module._handle
    count = 0 if handle is None else len(handle.flat_param._param_infos)
    return [Fsdp1Parameter(weakref.proxy(module), index) for index in range(count)]


def is_flat_parameter(tensor: Tensor) -> bool:
    return bool(getattr(tensor, "_is_flat_param", False))


# The reference probe


class QuietDispatchMode(torch.utils._python_dispatch.TorchDispatchMode):
    """A dispatch mode that does not import torch.compile's machinery to keep it out."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class BackgroundMode(QuietDispatchMode):
    """A dispatch mode that stays below the job's own, and leaves torch.compile to work as usual.

    It is not entered with `with`: it comes and goes in hooks, while the job may have modes open.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def keep_on_stack(self, wanted: bool) -> None:
        # A backward pass restores the stack as it was when it ends.
        if in_backward():
            return
        count = torch._C._len_torch_dispatch_stack()
        modes = [torch._C._get_dispatch_stack_at(n) for n in range(count)]
        if wanted != (self in modes):
            for _ in modes:
                torch._C._pop_torch_dispatch_stack(None)
            for mode in [self, *modes] if wanted else [m for m in modes if m is not self]:
                torch._C._push_on_torch_dispatch_stack(mode)


def running_node() -> Any:
    """The autograd node whose backward this thread is running, if any."""
    return torch._C._current_autograd_node()


def starts_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def is_checkpointing(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch.utils.checkpoint"


def is_recomputing() -> bool:
    """In a backward pass: whether torch's checkpointing, or a trainer's, is running a forward."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not is_checkpointing(frame):
        frame = frame.f_back
    return frame is not None or "Checkpoint" in type(running_node()).__name__


def loader_index_method() -> tuple[type, str]:
    """The class of a DataLoader's iterators, and its method that draws a batch's indices."""
    return torch.utils.data.dataloader._BaseDataLoaderIter, "_next_index"


def loader_turns(iterator: Any) -> tuple[int, int | None]:
    """The turn of the batch that is being asked of the workers, and of the one that was given."""
    if not hasattr(iterator, "_send_idx"):
        return 0, 0
    return iterator._send_idx, iterator._rcvd_idx - 1 if iterator._in_order else None


def named_arguments(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """What an ATen operator was given, by the names of its arguments."""
    names = (argument.name for argument in operator._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def written_arguments(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that an ATen operator changes in place."""
    schema = operator._schema
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(schema.arguments if schema.is_mutable else ())
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def version(tensor: Tensor) -> int:
    """Goes up when the tensor is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def backward_id() -> int:
    return int(torch._C._current_graph_task_id())


def next_node_number() -> int:
    """The `node_number` of the next autograd node that this thread makes."""
    return int(torch.autograd._get_sequence_nr())


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def gradient_is_wanted(position: int) -> bool:
    """In a node's hook: whether this backward needs the gradient of that input of the node."""
    following: Any = torch._C._current_autograd_node().next_functions[position][0]
    try:
        return bool(torch._C._will_engine_execute_node(following))
    except RuntimeError:
        # It refuses to say for a leaf that autograd.grad was asked about.
        return True


def function_base() -> type:
    """The class whose `apply` every autograd Function's call goes through."""
    # Where `apply` is written in Python, going in below it catches `f = Custom.apply` as well.
    below = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
    return torch.autograd.function._SingleLevelFunction if below else torch.autograd.Function


def module_state(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The parts of `vars(module)`: plain attributes with no hooks, tensors' tables, children's.

    A private flag about hooks is cleared too, so that transformers installs its own on a copy.
    """
    state: dict[str, Any] = {
        key: OrderedDict() if key.startswith("_") and "_hooks" in key else value
        for key, value in vars(module).items()
        if key != "_compiled_call_impl"
    }
    tables = {key: state.pop(key) for key in ("_parameters", "_buffers")}
    return state, tables, {"_modules": state.pop("_modules")}


def call_instead(module: nn.Module, function: Callable[..., Any]) -> None:
    """Make `module(...)` call `function(...)`, and no hook, not even a global one."""
    vars(module)["_compiled_call_impl"] = function


def run_forward_hooks(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    """The module's output after its own forward hooks. No global hook is run."""
    for key, hook in list(module._forward_hooks.items()):
        given = (args, kwargs) if key in module._forward_hooks_with_kwargs else (args,)
        if (changed := hook(module, *given, output)) is not None:
            output = changed
    return output


def has_step_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
