"""The node's current opt-out list, and the copy of it that is pinned for each analysis."""

import json

from wardstar.data.opt_outs import read_opt_outs
from wardstar.filesystem import write_atomically
from wardstar_node.node import Node
from wardstar_node.store.requests import RequestRecord

_PINNED_LIST_FILE = "opt-outs"


def load_current_opt_outs(node: Node) -> frozenset[str]:
    """Return the patient ids in the configured opt-out file, or an empty set if none is configured."""
    return read_opt_outs(node.directory / node.config.opt_outs) if node.config.opt_outs else frozenset()


def load_pinned_opt_outs(node: Node, record: RequestRecord) -> frozenset[str]:
    """Return the analysis's opt-out list. The first call pins it, so it is stable across rounds and restarts."""
    path = node.blob_store.get_path(record.id, _PINNED_LIST_FILE)
    if not path.exists():
        write_atomically(path, [json.dumps(sorted(load_current_opt_outs(node))).encode()])
    return frozenset(json.loads(path.read_bytes()))


def unpin_opt_outs(node: Node, record: RequestRecord) -> None:
    """Delete the analysis's pinned list, so that the current one is pinned next."""
    node.blob_store.delete_files(record.id, _PINNED_LIST_FILE)
