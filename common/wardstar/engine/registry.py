"""The installed methods, which packages register as entry points."""

import difflib
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import Any

from wardstar.errors import InvalidInputError
lazy from wardstar.engine.method import Method

_ENTRY_POINT_GROUP = "wardstar.methods"


def list_method_names() -> list[str]:
    """Return the sorted names of all installed methods, without importing them."""
    return sorted(entry_points(group=_ENTRY_POINT_GROUP).names)


def is_built_in_module(module_name: str) -> bool:
    """Return whether the method module `module_name` is part of Wardstar, rather than of a plug-in."""
    return module_name.partition(".")[0] in ("wardstar", "wardstar_methods")


def has_plug_ins() -> bool:
    """Return whether a third-party package provides any method."""
    return not all(is_built_in_module(entry.module) for entry in _get_cached_entry_points())


@cache
def _get_cached_entry_points() -> EntryPoints:
    """Return the method entry points as of the first call, because each lookup scans every installed package."""
    return entry_points(group=_ENTRY_POINT_GROUP)


def load_method(name: str) -> Method[Any] | None:
    """Import and return the method `name`, or None if it is not installed."""
    for entry in _get_cached_entry_points().select(name=name) or entry_points(group=_ENTRY_POINT_GROUP, name=name):
        method: Method[Any] = entry.load()
        return method
    return None


@cache
def get_method(name: str) -> Method[Any]:
    """Return the method `name`. Raise InvalidInputError, with a suggestion, if it is not installed."""
    if method := load_method(name):
        return method
    close_matches = difflib.get_close_matches(name, list_method_names(), n=1)
    hint = f"did you mean `{close_matches[0]}`?" if close_matches else "`wardstar methods` lists them"
    raise InvalidInputError.for_field("method", f"there is no method `{name}`; {hint}")


def is_script_method(name: str) -> bool:
    """Return whether the method `name` is installed and runs a researcher's script."""
    return (method := load_method(name)) is not None and method.script is not None
