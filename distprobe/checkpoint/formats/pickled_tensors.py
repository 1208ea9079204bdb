"""Finds a pickle's tensors and NumPy arrays, from the calls that would rebuild them."""

import re
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from distprobe.checkpoint.formats.numpy_file import is_pickled_array, pickled_array
from distprobe.checkpoint.formats.pickles import ATOMS, Placeholder, attributes
from distprobe.checkpoint.formats.section import FileSection, InMemory
from distprobe.checkpoint.formats.stored import (
    ITEM_SIZES,
    MAX_TENSORS,
    ParsedFile,
    PiecePosition,
    Shape,
    StoredTensor,
    ZeroIndex,
    as_shape,
    in_one_block,
    item_size,
    span,
    whole_number,
)
from distprobe.checkpoint.problems import Unreadable, corrupt

MAX_DEPTH = 200
MAX_KEY = 4096

_STORAGES = {
    **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
    **{"ComplexDouble": "complex128", "ComplexFloat": "complex64", "Untyped": "uint8"},
}
_UNDERSTOOD = re.compile(
    r"torch\.(_utils\._rebuild_(?!meta).*|_tensor\._rebuild.*|.*Storage|Size|Tensor|device"
    r"|per_\w+|serialization\._get_layout|storage\._load_from_bytes|nn\.parameter\.Parameter"
    r"|distributed\.(checkpoint|_?tensor|device_mesh|_mesh_layout)\..*)"
    r"|collections\.(OrderedDict|defaultdict)|builtins\.(set|frozenset|dict|list|bytes)|_codecs\.encode"
    r"|numpy\.(dtype|ndarray|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))"
)


@dataclass(frozen=True, eq=False)
class _Branch:
    """The tensors under a container.

    `size` counts them before any is listed, because a small pickle that refers to one container
    many times can name billions of tensors.
    """

    children: list[tuple[str, Any]]
    size: int
    # A module's names are joined with dots, as in its state dict.
    module: bool


_Node = StoredTensor | _Branch | None


def not_understood(named: set[str]) -> set[str]:
    """The classes and functions in `named` that the readers do not interpret."""
    return {
        name
        for name in named
        if not _UNDERSTOOD.fullmatch(name) and name.removeprefix("torch.") not in ITEM_SIZES
    }


def short_name(value: Placeholder) -> str:
    return value.name.rpartition(".")[2]


def storage_dtype(kind: Placeholder) -> str:
    name = short_name(kind).removesuffix("Storage")
    return _STORAGES.get(name, name.lower())


def _position(spec: dict[str, Any], ndim: int) -> tuple[Shape, ...] | None:
    """For each dimension of a DTensor, its mesh coordinates that split it, outermost first."""
    coordinate = attributes(spec["mesh"]).get("_coordinate_on_dim")
    orders = [entry.args[1] for entry in spec.get("shard_order") or ()]
    splits: list[list[tuple[str, int]]] = [[] for _ in range(ndim)]
    if coordinate is None:
        return None
    for placement, index in zip(spec["placements"], as_shape(coordinate), strict=True):
        if (kind := short_name(placement)) != "Replicate":
            if (dim := attributes(placement).get("dim")) is None:
                return None
            splits[dim].append((kind, index))
    for split in splits:
        kinds = [kind for kind, _ in split]
        # FSDP2 over tensor parallelism: the later mesh dimension split the tensor first.
        if kinds == ["_StridedShard", "Shard"]:
            split.reverse()
        elif set(kinds) - {"Shard"} or any(list(o) != sorted(as_shape(o)) for o in orders):
            return None
    return tuple(tuple(index for _, index in split) for split in splits)


def _flat(node: _Node, keys: tuple[str, ...] = (), joined: bool = False) -> Iterator[StoredTensor]:
    if isinstance(node, StoredTensor):
        yield replace(node, keys=keys)
    elif node:
        for name, child in node.children:
            longer = (*keys[:-1], f"{keys[-1]}.{name}") if joined else (*keys, name)
            yield from _flat(child, longer, joined or node.module)


class _TensorFinder:
    """One walk over an object graph, which may share objects and hold cycles."""

    def __init__(self, locate: Callable[[Placeholder], tuple[str, FileSection]]) -> None:
        self._locate, self._depth = locate, 0
        self._buffers: dict[int, InMemory] = {}
        self.parsed = ParsedFile()
        # Each object is held beside its result, so that its id is not reused.
        self._seen: dict[int, tuple[Any, _Node]] = {}

    def tensors(self, value: Any) -> _Node:
        if isinstance(value, ATOMS):
            return None
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        self._seen[id(value)] = value, None
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise corrupt(f"its objects are nested over {MAX_DEPTH} deep")
        if isinstance(value, Placeholder):
            found, repeats = self._object(value)
        else:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            found, repeats = self._branch(items), True
        self._depth -= 1
        if repeats:
            self._seen[id(value)] = value, found
        return found

    def _branch(self, items: Iterable[tuple[Any, Any]], module: bool = False) -> _Node:
        children = [
            # An optimizer's own state is keyed by parameters, which have no names.
            (str(key if isinstance(key, (*ATOMS, tuple)) else number)[:MAX_KEY], node)
            for number, (key, value) in enumerate(items)
            if (node := value if isinstance(value, StoredTensor) else self.tensors(value))
        ]
        size = sum(node.size if isinstance(node, _Branch) else 1 for _, node in children)
        if size > MAX_TENSORS:
            raise corrupt(f"it claims more than the limit of {MAX_TENSORS:,} tensors")
        return _Branch(children, size, module) if children else None

    def _object(self, value: Placeholder) -> tuple[_Node, bool]:
        """An object's tensors, and whether to list them again if the object is met again.

        A tensor or module that is referred to twice is a tied weight. For any other object, a
        second reference is only a back-pointer.
        """
        if value.args is None:
            return None, True
        if is_pickled_array(value):
            with self.parsed.skipping_unsupported("a NumPy array"):
                array = pickled_array(value, self._buffers)
                return array if isinstance(array, StoredTensor) else self.tensors(array), True
            return None, True
        if _is_storage(value):
            dtype, data = self._locate(value)
            return dense_view(dtype, data, 0, [data.size // item_size(dtype)], [1]), True
        if value.name.startswith("torch.") and (found := self._rebuilt(value)):
            return found, True
        state = attributes(value)
        if all(isinstance(state.get(key), dict) for key in ("_parameters", "_buffers", "_modules")):
            return self._module(state), True
        members = [*enumerate(value.args), *value.items.items(), *state.items()]
        return self._branch(members if state else [*members, ("state", value.state)]), False

    def _module(self, state: dict[str, Any]) -> _Node:
        """The tensors that `state_dict()` would return for a pickled `nn.Module`."""
        transient = {n for n in state.get("_non_persistent_buffers_set", ()) if isinstance(n, str)}
        buffers = [item for item in state["_buffers"].items() if item[0] not in transient]
        members = [*state["_parameters"].items(), *buffers, *state["_modules"].items()]
        return self._branch(members, module=True)

    def _rebuilt(self, call: Placeholder) -> _Node:
        args: Any = call.args
        match short_name(call):
            case "_rebuild_tensor":
                return self._dense(args)
            case "_rebuild_tensor_v2":
                return self._dense(args, None, args[6:])
            case "_rebuild_tensor_v3":
                return self._dense(args, short_name(args[6]), args[7:])
            case "_rebuild_qtensor":
                parts = self._dense(args), *map(_number_as_tensor, args[4][1:3])
                return self._branch(zip(("int_repr", "scale", "zero_point"), parts, strict=True))
            case "_rebuild_sparse_tensor":
                coo = args[0].args == ("torch.sparse_coo",)
                names = ("indices", "values") if coo else ("offsets", "indices", "values")
                return self._branch(zip(names, args[1], strict=False))
            case "_rebuild_from_type" | "_rebuild_from_type_v2":
                return self._subclass(args[0], args[2], args[3])
            case "Parameter" | "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return self.tensors(args[0])
            case "_rebuild_device_tensor_from_cpu_tensor" | "_rebuild_device_tensor_from_numpy":
                return self.tensors(args[0])
            case "_rebuild_meta_tensor_no_storage":
                self.parsed.unread.append(("a meta tensor", "it was saved with no data"))
        return None

    def _subclass(self, function: Placeholder, args: tuple[Any, ...], state: Any) -> _Node:
        if short_name(function) != "_rebuild_wrapper_subclass":
            return self.tensors(Placeholder(function.name, tuple(args)))
        inner = attributes(Placeholder("state", state=state))
        if short_name(args[0]) != "DTensor":
            return self.tensors(inner or state)
        whole, local = as_shape(args[2]), self.tensors(inner["_local_tensor"])
        if not isinstance(local, StoredTensor) or len(local.shape) != len(whole):
            return local
        position = _position(attributes(inner["_spec"]), len(whole))
        replica = position is not None and not any(position)
        return local if replica else replace(local, place=PiecePosition(position, whole))

    def _dense(self, args: Any, dtype: str | None = None, metadata: Any = ()) -> StoredTensor:
        storage, first, shape, strides = args[:4]
        flags = (metadata and metadata[0]) or {}
        stored_as, data = self._locate(storage)
        dtype = dtype or stored_as
        tensor = dense_view(dtype, data, first, shape, strides)
        signed = dtype.startswith("complex") or dtype in ("float16", "float32", "float64")
        marks = tuple(flag for flag in ("conj", "neg") if signed and flags.get(flag))
        return replace(tensor, flags=marks) if marks else tensor


def dense_view(dtype: str, data: FileSection, first: Any, shape: Any, strides: Any) -> StoredTensor:
    """The strided view of the storage `data` that starts at its element `first`."""
    size, shape, strides = item_size(dtype), as_shape(shape), as_shape(strides)
    needed = (whole_number(first) + span(shape, strides)) * size
    if len(strides) != len(shape) or (needed > data.size and 0 not in shape):
        raise corrupt(
            f"a tensor of shape {list(shape)} claims {needed:,} bytes "
            f"of a storage that has {data.size:,}"
        )
    return in_one_block(dtype, shape, data.source, data.start + first * size, strides)


def _is_storage(value: Placeholder) -> bool:
    """True for a storage. One that is met outside a tensor is read as a flat tensor."""
    match value:
        case Placeholder("persistent id", [["storage", *_]]):
            return True
    return value.name == "torch.storage._load_from_bytes"


def _number_as_tensor(value: Any) -> Any:
    """A quantiser's scale is part of the weight, whether it is one number or one per channel."""
    if isinstance(value, int | float):
        return in_one_block("float64", (), InMemory(struct.pack("<d", float(value))), 0)
    return value


def _zero_index(root: Any) -> ZeroIndex | None:
    def shapes(listed: Any) -> dict[str, Shape]:
        return {name: as_shape(shape) for name, shape in (listed or {}).items()}

    match root:
        case {"param_shapes": list(groups), "shared_params": dict(tied)}:
            # Another program may use these keys for something else.
            with suppress(AttributeError, Unreadable):
                # One dict that is listed many times must not be copied as often.
                if len(set(map(id, groups))) == len(groups):
                    frozen = shapes(root.get("frozen_param_shapes"))
                    names = {name: to for name, to in tied.items() if isinstance(to, str)}
                    return ZeroIndex(list(map(shapes, groups)), frozen, names)
    return None


def find_tensors(root: Any, locate: Callable[[Placeholder], tuple[str, FileSection]]) -> ParsedFile:
    """The tensors under `root`. `locate` gives a storage's dtype and bytes."""
    finder = _TensorFinder(locate)
    tensors = list(_flat(finder.tensors(root)))
    return replace(finder.parsed, tensors=tensors, zero_index=_zero_index(root))
