"""The child's entry point, environment variables and channel setup."""

import gc
import importlib
import multiprocessing
import os
import site
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from wardstar.errors import SandboxError
from wardstar.sandbox.channel import Channel

STORAGE_VARIABLE = "WARDSTAR_STORAGE"
_NUMERICAL_VARIABLE_PREFIXES = (
    "OMP_",
    "OPENBLAS_",
    "MKL_",
    "VECLIB_",
    "NUMEXPR_",
    "NUMBA_NUM_THREADS",
    "CUDA_VISIBLE_DEVICES",
)


def build_python_command(module: str, *arguments: str) -> list[str]:
    """Return the command line that runs `module` in this interpreter, unbuffered and with a safe `sys.path`."""
    return [sys.executable, "-P", "-u", "-m", module, *arguments]


def get_numerical_variables() -> dict[str, str]:
    """Return the environment variables that set numerical libraries' thread counts and visible GPUs."""
    return {name: value for name, value in os.environ.items() if name.startswith(_NUMERICAL_VARIABLE_PREFIXES)}


def build_environment(scratch: str, storage: str | None) -> dict[str, str]:
    """Return a child's complete environment, with HOME and TMPDIR set to the `scratch` directory."""
    variables = get_numerical_variables()
    # The interpreter may need these two variables to start.
    variables |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "SYSTEMROOT") if name in os.environ}
    variables |= dict.fromkeys(("HOME", "TMPDIR", "USERPROFILE"), scratch)
    variables |= {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath]),
        "USER": "sandbox",
        "PYTHONUTF8": "1",
        "MPLBACKEND": "Agg",
    }
    if site.ENABLE_USER_SITE:
        variables["PYTHONUSERBASE"] = site.getuserbase()
    if storage:
        variables[STORAGE_VARIABLE] = storage
    return variables


def open_channel() -> Channel:
    """Move the channel from stdin and stdout to new descriptors, so that `print` and `input` cannot corrupt it."""
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    null_fd = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null_fd, 0)
    os.close(null_fd)
    os.dup2(2, 1)
    return channel


def serve_module(module: str, confine: Callable[[], None] = lambda: None) -> NoReturn:
    """Call `confine`, run `main(channel)` of `module`, and exit the process.

    The first message, sent before any user code runs, is empty on success or holds the confinement error.
    """
    try:
        channel = open_channel()
        try:
            confine()
        except SandboxError as error:
            channel.send(str(error).encode())
        else:
            channel.send(b"")
            _set_default_start_method()
            _import_without_gc(module).main(channel)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)  # Exit without joining threads that user code left running.


def _set_default_start_method() -> None:
    """Make `fork` the default start method of multiprocessing on Linux.

    Python's default, `forkserver`, needs a socket, which the sandbox denies. It also imports the target function
    by name, which fails for code that arrived over the channel.
    """
    if sys.platform == "linux":
        # This attribute is private. The only public API is `set_start_method`, after which a script's own call to it
        # would raise RuntimeError.
        vars(multiprocessing.context._default_context)["_default_context"] = multiprocessing.get_context("fork")


def _import_without_gc(module: str) -> ModuleType:
    """Import `module` with garbage collection disabled: large libraries create many objects and little garbage."""
    gc.disable()
    imported = importlib.import_module(module)
    gc.freeze()
    gc.enable()
    return imported


if __name__ == "__main__":
    serve_module(sys.argv[1])
