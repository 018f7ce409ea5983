"""Publication of steward-reviewed data dictionaries, the hub's only information about a dataset's columns."""

from functools import lru_cache
from pathlib import Path

import structlog
from pydantic import Field

from wardstar.api.catalogue import Dictionary, parse_published_dictionary
from wardstar.document import MAX_BYTES, load_document
from wardstar.errors import InvalidInputError
from wardstar_node.node import Node

DICTIONARY_DIRECTORY = "dictionaries"

log = structlog.get_logger()


class DictionaryFile(Dictionary):
    """A dataset's dictionary, with a flag that records the steward's review."""

    reviewed: bool = Field(False, description="Nothing is published until this is true.")


def get_dictionary_path(node: Node, dataset: str) -> Path:
    """Return the path of the dictionary file of `dataset`, which need not exist."""
    return node.directory / DICTIONARY_DIRECTORY / f"{dataset}.yaml"


def read_reviewed_dictionary(path: Path) -> str | None:
    """Return the dictionary as JSON for the hub, or None if it is not marked as reviewed.

    The JSON omits the file's comments, which contain exact counts. Raise InvalidInputError if the dictionary is invalid
    or too large.
    """
    dictionary = load_document(DictionaryFile, path)
    text = dictionary.model_dump_json(exclude={"reviewed"}, exclude_defaults=True)
    if len(text.encode()) > MAX_BYTES:
        raise InvalidInputError(f"{path} exceeds {MAX_BYTES >> 20} MiB; publish fewer levels")
    try:
        # One unreadable dictionary would make the hub reject the node's entire report.
        parse_published_dictionary(text)
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None
    return text if dictionary.reviewed else None


def collect_published_dictionaries(node: Node) -> dict[str, str]:
    """Return the JSON of each valid, reviewed dictionary by dataset name, and audit any changes."""
    texts = {
        dataset: text
        for dataset in node.config.datasets
        if (text := _read_if_present(get_dictionary_path(node, dataset)))
    }
    # Audit each change before the report that discloses it is sent.
    node.dictionary_repository.record_published(texts)
    return texts


def _read_if_present(path: Path) -> str | None:
    try:
        change_time_ns = path.stat().st_ctime_ns  # Unlike mtime, ctime also changes when permissions are fixed.
    except FileNotFoundError:
        return None
    except OSError:
        change_time_ns = None  # The read fails too, and logs the cause once.
    return _read_cached(path, change_time_ns)


@lru_cache(maxsize=1024)
def _read_cached(path: Path, change_time_ns: int | None) -> str | None:
    try:
        return read_reviewed_dictionary(path)
    except InvalidInputError as error:
        log.error("cannot publish an invalid dictionary", cause=str(error))
        return None
