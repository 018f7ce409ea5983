"""Local files that a method reads at the hub. An analysis references each by its BLAKE3 digest."""

import re
from collections.abc import Iterator
from pathlib import Path

from blake3 import blake3

from wardstar.errors import InvalidInputError
from wardstar.spec.analysis import Analysis
lazy from wardstar.engine.registry import load_method

MAX_BYTES = 2 << 30


def format_reference(hasher: blake3) -> str:
    """Return the content reference `blake3-HEX` for the data that `hasher` has consumed."""
    return f"blake3-{hasher.hexdigest()}"


def is_reference(text: str) -> bool:
    """Return whether `text` is a content reference rather than a path."""
    return bool(re.fullmatch("blake3-[0-9a-f]{64}", text))


def iter_file_params(analysis: Analysis) -> Iterator[tuple[str, str]]:
    """Yield the name and value of each param that the analysis's method declares as a file.

    Yield nothing if the method is not installed here, since a hub can have methods that its client lacks.
    """
    for name in method.files if (method := load_method(analysis.method)) else ():
        if isinstance(value := analysis.params.get(name), str):
            yield name, value


def resolve_file_paths(analysis: Analysis, origin: object) -> Analysis:
    """Return `analysis` after its method's `pack` hook, with absolute paths in its file params.

    Paths are relative to the directory of `origin` if that is a path, else to the working directory.
    """
    base_directory = Path(origin).parent if isinstance(origin, str | Path) else Path()
    analysis = method.pack(analysis, base_directory) if (method := load_method(analysis.method)) else analysis
    paths = {name: value for name, value in iter_file_params(analysis) if not is_reference(value)}
    absolute_paths = {
        name: str((base_directory / Path(value).expanduser()).absolute()) for name, value in paths.items()
    }
    return analysis.model_copy(update={"params": analysis.params | absolute_paths})


def replace_files_with_digests(analysis: Analysis, origin: object) -> tuple[Analysis, dict[str, Path]]:
    """Return `analysis` with each file path replaced by a content reference, and the path of each reference.

    Raise InvalidInputError if a file is missing or larger than MAX_BYTES.
    """
    analysis = resolve_file_paths(analysis, origin)
    params, files = dict(analysis.params), {}
    for name, value in iter_file_params(analysis):
        if is_reference(value):
            continue
        path = Path(value)
        if not path.is_file():
            raise InvalidInputError.for_field(f"params.{name}", f"there is no file {path}; check the path")
        if path.stat().st_size > MAX_BYTES:
            raise InvalidInputError.for_field(
                f"params.{name}", f"a file holds at most {MAX_BYTES >> 30} GiB; use a smaller one"
            )
        params[name] = format_reference(blake3().update_mmap(path))
        files[params[name]] = path
    return analysis.model_copy(update={"params": params}), files
