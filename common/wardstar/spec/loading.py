"""Loading of an analysis from a YAML file, a Star script or a mapping."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wardstar.document import load_document, read_bounded_file, validate_document
from wardstar.errors import InvalidInputError
from wardstar.spec.analysis import Analysis

AnalysisLike = Analysis | Mapping[str, Any] | Path | str


def read_analysis(source: AnalysisLike, *, script: bool = False, **overrides: Any) -> Analysis:
    """Return the validated analysis for `source`, which is a path, a mapping or an Analysis.

    A path is read as a Star script if it ends in `.py` or `script` is true. Each override that is not None replaces the
    field of that name. Raise InvalidInputError if the analysis is unreadable or invalid.
    """
    if isinstance(source, str | Path):
        path = Path(source)
        is_script = script or is_script_file(path.name)
        source = parse_script(read_bounded_file(path), str(path)) if is_script else load_document(Analysis, path)
    fields = source.model_dump() if isinstance(source, Analysis) else dict(source)
    return validate_document(Analysis, fields | {name: value for name, value in overrides.items() if value is not None})


def is_script_file(filename: str) -> bool:
    """Return whether a file called `filename` holds a script, as opposed to a YAML or JSON document."""
    return filename.lower().endswith(".py")


def parse_script(content: bytes, name: str = "the script") -> dict[str, Any]:
    """Return the analysis document that runs the script `content`. Raise InvalidInputError if it is not UTF-8."""
    try:
        return {"method": "star", "params": {"script": content.decode("utf-8-sig")}}
    except UnicodeDecodeError:
        raise InvalidInputError(f"{name} is not UTF-8 text; save it as UTF-8") from None
