"""The one way in which distprobe replaces a function of torch or of a trainer, and puts it back.

Several probes may patch one function at once, and close in any order. docs/architecture.md lists
everything that is patched.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
import wrapt

from distprobe.probe import torch_private

# Called as `around(original, *args, **kwargs)` in place of the function.
Around = Callable[..., Any]
Undo = Callable[[], None]


class _Site:
    """One replaced attribute, and the functions that are around the original at present."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.arounds: list[Around] = []
        # None if the class inherits the attribute.
        self.own = vars(owner).get(name)
        found = next(vars(base)[name] for base in _lookup_order(owner) if name in vars(base))
        binds_class = isinstance(found, classmethod) or type(found) is _BUILTIN_CLASSMETHOD
        self.original = original = _unbound(found) if binds_class else found
        self.call: Callable[..., Any] = original

        def current() -> Callable[..., Any]:
            return self.call

        # torch.compile traces this, and can take nothing but functions from its closure.
        @functools.wraps(original, updated=())
        def patched(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return original(*args, **kwargs)
            return current()(*args, **kwargs)

        torch_private.skip_own_frame(patched)
        torch_private.skip_own_frame(current)
        self.replacement: Any = classmethod(patched) if binds_class else patched
        setattr(owner, name, self.replacement)

    def compose(self) -> None:
        call = self.original
        for around in self.arounds:
            call = functools.partial(around, call)
        self.call = call

    def restore(self) -> bool:
        """Put the original back, unless other code has patched over ours since."""
        if vars(self.owner).get(self.name) is not self.replacement:
            return False
        if self.own is None:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.own)
        return True


_BUILTIN_CLASSMETHOD = type(vars(dict)["fromkeys"])
_lock = threading.RLock()
_sites: dict[tuple[Any, str], _Site] = {}


def _lookup_order(owner: Any) -> tuple[Any, ...]:
    return getattr(owner, "__mro__", (owner,))


def _unbound(method: Any) -> Callable[..., Any]:
    return lambda kind, *args, **kwargs: method.__get__(None, kind)(*args, **kwargs)


def patch(owner: type | ModuleType, name: str, around: Around) -> Undo:
    """Send calls of a class's or a module's function through `around`.

    Code that torch.compile traces calls the original.
    """
    torch_private.skip_own_frame(getattr(around, "__func__", around))
    with _lock:
        site = _sites[owner, name] = _sites.get((owner, name)) or _Site(owner, name)
        site.arounds.append(around)
        site.compose()

    def undo() -> None:
        with _lock:
            site.arounds.remove(around)
            site.compose()
            if not site.arounds and site.restore():
                del _sites[owner, name]

    return undo


def patch_on_import(target: str, around: Around, missing: Callable[[str], None]) -> Undo:
    """`patch` a target such as `package.module:Class.method` once the job imports its module.

    Of names written `new|old`, the first that exists is patched. If none does, `missing` is told.
    """
    module_name, _, path = target.partition(":")
    *classes, names = path.split(".")
    undo = ExitStack()
    # An import hook cannot be taken back, so it must not keep `around` alive after the undo.
    wanted = [(around, missing)]
    undo.callback(wanted.clear)

    def imported(module: ModuleType) -> None:
        for around, missing in wanted:
            owner: Any = module
            for part in classes:
                owner = getattr(owner, part, None)
            name = next((name for name in names.split("|") if hasattr(owner, name)), None)
            if name is None:
                missing(target)
            else:
                undo.callback(patch(owner, name, around))

    wrapt.register_post_import_hook(imported, module_name)
    return undo.close


def patched_names() -> list[str]:
    """What is patched at this moment, as `Class.method` or `module.function`."""
    with _lock:
        return [f"{site.owner.__name__}.{site.name}" for site in _sites.values() if site.arounds]
