"""The `wardstar node describe` command."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Argument

from wardstar.errors import WardstarError
from wardstar.filesystem import write_atomically
from wardstar_cli.display import print_stdout
from wardstar_cli.options import DEFAULT_NODE_DIR, NodeDirOption
from wardstar_node.node import Node
lazy from wardstar.data.opt_outs import exclude_opted_out_rows
lazy from wardstar.data.snapshot import PATIENT_TABLE
lazy from wardstar_node.datasets import dictionaries, opt_outs
lazy from wardstar_node.datasets.dictionary_inference import format_event_tables, infer_dictionary
lazy from wardstar_node.sources.registry import load_views, open_source


def command(
    dataset: Annotated[str, Argument(help="Its name in node.yaml.")], node_directory: NodeDirOption = DEFAULT_NODE_DIR
) -> None:
    """Draft a dataset's dictionary, for you to review. Once reviewed, researchers can see which variables it has."""
    node = Node(node_directory)
    if (settings := node.config.datasets.get(dataset.lower())) is None:
        raise WardstarError(
            f"node.yaml has no dataset `{dataset}`; it has: {', '.join(node.config.datasets) or 'none'}"
        )
    if (path := dictionaries.get_dictionary_path(node, dataset.lower())).exists():
        raise WardstarError(f"{path} exists; edit it, or move it away for a new draft")
    tables = open_source(settings, node.directory).open_tables(load_views(settings, node.directory))
    with TemporaryDirectory(dir=node.directory) as scratch_directory:
        snapshot = tables.write_snapshot([PATIENT_TABLE], Path(scratch_directory))
        table = snapshot.read(PATIENT_TABLE, snapshot.list_columns(PATIENT_TABLE))
    events = {name: tables.list_columns(name) for name in tables.list_event_tables()}
    if patient_column := settings.patient_column:
        table = exclude_opted_out_rows(table, patient_column, opt_outs.load_current_opt_outs(node))
    text = infer_dictionary(table, patient_column, node.config.min_cohort) + format_event_tables(events)
    write_atomically(path, [text.encode()], replace=False)
    print_stdout(f"Wrote {path}. Review it, and set `reviewed: true` to publish it.")
