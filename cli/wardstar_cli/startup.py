"""Optimizations that shorten the startup and exit time of a command."""

import atexit
import gc
import os
import sys

lazy import pyarrow as pa

lazy from wardstar.engine.registry import has_plug_ins


def configure_startup() -> None:
    """Reduce garbage collection, and disable library features that are slow to load and that no command uses."""
    gc.set_threshold(100_000)  # Imports create many objects and little garbage, so collect less often.
    atexit.register(gc.freeze)
    # Otherwise pydantic scans every installed package for plug-ins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    _skip_httpx_command_line()


def _skip_httpx_command_line() -> None:
    """Stop httpx from importing its command line, whose click, rich and pygments add a tenth to a short command.

    The module's name is private, but httpx has no option for this, and lazy imports do not apply in its `try` block.
    If the name changes, only the saving is lost.
    """
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]


def defer_pandas_import() -> None:
    """Stop pyarrow from importing pandas on its first conversion, which it does to detect a Series.

    The import adds a quarter to a small simulation. pyarrow has no option for this, and lazy imports do not apply to
    compiled code, so this relies on pyarrow remembering that its first attempt failed.

    Afterwards pyarrow recognizes a Series only once it has been asked for a DataFrame. Wardstar's code allows for that,
    but a plug-in may not, so this does nothing if one is installed.
    """
    if "pandas" not in sys.modules and not has_plug_ins():
        sys.meta_path.insert(0, finder := _PandasBlockingFinder())
        pa.scalar(0)
        sys.meta_path.remove(finder)


class _PandasBlockingFinder:
    """Makes `import pandas` fail. None in `sys.modules` would not: Cython returns it as the module."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)
