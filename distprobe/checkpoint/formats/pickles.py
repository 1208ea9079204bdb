"""Reads a pickle as plain data.

`pickle.Unpickler` is not used, not even restricted: it calls what it finds, and a few bytes can
make it allocate gigabytes or overflow the C stack. Here the opcodes only build lists, dicts and
placeholders. Nothing is imported and nothing is called.
"""

import pickletools
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from distprobe.checkpoint.problems import parsing

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = frozenset(
    op.name for op in pickletools.opcodes if op.arg and op.stack_after and not op.stack_before
) - {"GET", "BINGET", "LONG_BINGET", "GLOBAL", "PERSID", "EXT1", "EXT2", "EXT4"}
_DICTS = ("collections.OrderedDict", "collections.defaultdict", "builtins.dict")
_SEQUENCES = ("torch.Size", "builtins.set", "builtins.frozenset", "builtins.list")
ATOMS = (str, bytes, int, float, type(None))


@dataclass(eq=False, repr=False, slots=True)
class Placeholder:
    """Stands for a class or function that the pickle names or, with `args`, for a call to it."""

    name: str
    args: tuple[Any, ...] | None = None
    state: Any = None
    # What SETITEMS and APPENDS added, if the object is a subclass of dict or list.
    items: dict[Any, Any] = field(default_factory=dict)


def _key(key: Any) -> Any:
    """A safe dict key. A nested tuple is replaced, since hashing it can take exponential time."""
    flat = isinstance(key, tuple) and len(key) <= 16 and all(isinstance(k, ATOMS) for k in key)
    return key if flat or isinstance(key, (*ATOMS, Placeholder)) else Placeholder("key")


def _set_items(target: Any, flat: list[Any]) -> Any:
    items = target.items if isinstance(target, Placeholder) else target
    items.update(zip(map(_key, flat[::2]), flat[1::2], strict=True))
    return target


def _append(target: Any, values: list[Any]) -> None:
    if isinstance(target, Placeholder):
        target.items.update(enumerate(values, len(target.items)))
    else:
        target.extend(values)


def _call(function: Placeholder, args: Any) -> Any:
    if not isinstance(args, tuple):
        raise TypeError("a call's arguments are not a tuple")
    first = args[0] if args else []
    if function.name in _SEQUENCES and isinstance(first, list | tuple):
        return first
    if function.name in _DICTS:
        # Python 2 passed the items as pairs. The list is emptied, so that reusing it costs nothing.
        pairs = first if isinstance(first, list) else []
        items = {_key(key): value for key, value in pairs}
        pairs.clear()
        return items
    return Placeholder(function.name, args)


def _run(file: Any, named: set[str]) -> Any:
    """Interpret opcodes up to STOP. `pickle_size` has already bounded their number."""
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[Any, Any] = {}

    def find(module: str, name: str) -> Placeholder:
        module = "builtins" if module == "__builtin__" else module
        named.add(full := module[:200] + "." + name[:200])
        return Placeholder(full)

    arg: Any
    for opcode, arg, _ in pickletools.genops(file):
        op = opcode.name
        if op in _LITERALS:
            stack.append(bytes(arg) if op == "BYTEARRAY8" else arg)
            continue
        marked: list[Any] = []
        if pickletools.markobject in opcode.stack_before:
            marked, stack = stack, outer.pop()
        match op:
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if arg is None else arg] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[arg])
            case "MARK":
                outer.append(stack)
                stack = []
            case "TUPLE":
                stack.append(tuple(marked))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple([stack.pop() for _ in range(int(op[-1]))][::-1]))
            case "EMPTY_LIST" | "LIST" | "EMPTY_SET" | "FROZENSET":
                stack.append(marked)
            case "EMPTY_DICT" | "DICT":
                stack.append(_set_items({}, marked))
            case "SETITEMS":
                _set_items(stack[-1], marked)
            case "SETITEM":
                _set_items(stack[-3], [stack.pop(-2), stack.pop()])
            case "APPENDS" | "ADDITEMS":
                _append(stack[-1], marked)
            case "APPEND":
                _append(stack[-2], [stack.pop()])
            case "GLOBAL":
                stack.append(find(*arg.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(find(stack.pop(-2), stack.pop()))
            case "REDUCE" | "NEWOBJ":
                stack.append(_call(stack.pop(-2), stack.pop()))
            case "NEWOBJ_EX":
                stack.pop()
                stack.append(_call(stack.pop(-2), stack.pop()))
            case "INST":
                stack.append(_call(find(*arg.split(" ", 1)), tuple(marked)))
            case "OBJ":
                stack.append(_call(marked[0], tuple(marked[1:])))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Placeholder):
                    stack[-1].state = state
            case "BINPERSID":
                stack.append(Placeholder("persistent id", (stack.pop(),)))
            case "EXT1" | "EXT2" | "EXT4" | "PERSID":
                stack.append(find("extension", str(arg)))
            case "POP":
                if stack:
                    stack.pop()
                else:
                    stack = outer.pop()
            case "DUP":
                stack.append(stack[-1])
            case "PROTO" | "FRAME" | "POP_MARK" | "STOP":
                pass
            case _:
                stack.append(_CONSTANTS[op])
    return stack.pop()


def read_pickle(file: Any, named: set[str]) -> Any:
    """The next pickle in `file`. The classes and functions that it names are added to `named`."""
    with parsing("the pickle"):
        with suppress(MemoryError):
            return _run(file, named)
        # Raised anew, because the first error's traceback held all that had been built.
        raise MemoryError


def attributes(value: Placeholder) -> dict[Any, Any]:
    """An object's attributes, from its `__dict__` and its slots."""
    states = value.state if isinstance(value.state, tuple) else (value.state,)
    return {k: v for state in states if isinstance(state, dict) for k, v in state.items()}
