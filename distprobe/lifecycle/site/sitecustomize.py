"""Starts distprobe in a Python process when that process imports torch.

`distprobe run` puts this folder first on PYTHONPATH, so Python imports this file as it starts.
Every Python under the command does, whatever its version and packages. So until torch is imported,
this loads no module that Python has not already loaded, apart from the user's own sitecustomize.
"""

# ruff: noqa: PTH100, PTH118, PTH120
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_FOLDER))


def _warn(error: "Exception") -> None:
    message = "distprobe: process {} ({}) is not probed, and goes on: {}: {}\n"
    sys.stderr.write(message.format(os.getpid(), sys.executable, type(error).__name__, error))


def _is_importing_distprobe() -> bool:
    ours = [module for name, module in list(sys.modules.items()) if name.startswith("distprobe")]
    return any(getattr(module.__spec__, "_initializing", False) for module in ours)


def _import_our_package() -> None:
    """Import the distprobe that holds this file, without putting its neighbours on the path."""
    from importlib.util import module_from_spec, spec_from_file_location

    spec = spec_from_file_location("distprobe", os.path.join(_PACKAGE, "__init__.py"))
    if spec and spec.loader and "distprobe" not in sys.modules:
        sys.modules["distprobe"] = package = module_from_spec(spec)
        spec.loader.exec_module(package)


def _start(*_: object) -> None:
    try:
        if _is_importing_distprobe():
            # One of distprobe's own modules is importing torch, so ours cannot be imported yet.
            _start_with_the_first_parameter()
            return
        _import_our_package()
        from distprobe.probe.process import probe_this_process

        probe_this_process()
    except Exception as error:
        _warn(error)


def _start_with_the_first_parameter() -> None:
    from torch.nn.modules import module

    def start(*_: object) -> None:
        # torch is looping over these hooks, so the table is replaced and not changed.
        hooks = module._global_parameter_registration_hooks.copy()
        del hooks[handle.id]
        module._global_parameter_registration_hooks = hooks
        _start()

    handle = module.register_module_parameter_registration_hook(start)


class _TorchWatcher:
    """An import finder that finds nothing, and hands over to wrapt when torch is asked for."""

    done = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "torch" or self.done:
            return None
        self.done = True
        try:
            from importlib.util import find_spec

            import wrapt
        except Exception as error:
            _warn(error)
            return None
        wrapt.register_post_import_hook(_start, "torch")
        return find_spec("torch")


def _run_the_users_own() -> None:
    this = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
if "torch" in sys.modules:
    _start()
else:
    sys.meta_path.insert(0, _TorchWatcher())  # type: ignore[arg-type]
_run_the_users_own()
