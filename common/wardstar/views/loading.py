"""Loading of views from files, both bundled and user-supplied."""

from functools import cache
from pathlib import Path

from wardstar.document import parse_json, read_bounded_file
from wardstar.errors import InvalidInputError
from wardstar.views.view import View, compile_view

_BUNDLED_DIRECTORY = Path(__file__).with_name("bundled")


def list_bundled_names() -> list[str]:
    """Return the sorted resource types that have a bundled view."""
    return sorted(path.stem for path in _BUNDLED_DIRECTORY.glob("*.json"))


@cache
def bundled_view(name: str) -> View:
    """Return the bundled view of the resource type `name`, ignoring case. Raise InvalidInputError if there is none."""
    for bundled_name in list_bundled_names():
        if bundled_name.lower() == name.lower():
            return load_view(_BUNDLED_DIRECTORY / f"{bundled_name}.json")
    raise InvalidInputError(f"no bundled view is named {name!r}; use one of {', '.join(list_bundled_names())}")


def load_view(path: Path) -> View:
    """Compile the ViewDefinition in the JSON file `path`. Raise InvalidInputError if it is invalid."""
    content = read_bounded_file(path)
    try:
        return compile_view(parse_json(content))
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}", error.fields) from None
