"""The `wardstar node refresh` command."""

from typing import Annotated

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from typer import Argument, Option

from wardstar.errors import WardstarError
from wardstar_cli.display import print_stdout
from wardstar_cli.options import DEFAULT_NODE_DIR, NodeDirOption
from wardstar_node.node import Node
lazy from wardstar_node.datasets.cache import DatasetCache, delete_unused_caches


def command(
    datasets: Annotated[list[str] | None, Argument(help="Their names in node.yaml.", show_default="all")] = None,
    table: Annotated[
        list[str] | None, Option(help="An event table to cache as well; repeat it, or write `all`.")
    ] = None,
    node_directory: NodeDirOption = DEFAULT_NODE_DIR,
) -> None:
    """Read datasets into the cache again, so that analyses start at once and on current data."""
    node = Node(node_directory)
    configured_datasets = node.config.datasets
    for name in {name.lower() for name in datasets or ()} - configured_datasets.keys():
        raise WardstarError(f"node.yaml has no dataset `{name}`; it has: {', '.join(configured_datasets) or 'none'}")
    delete_unused_caches(node.directory, configured_datasets)
    for name in [name.lower() for name in datasets or configured_datasets]:
        if configured_datasets[name].refresh == "always":
            print_stdout(f"{name}: not cached, since it has `refresh: always`")
            continue
        cache = DatasetCache(node.directory, name, configured_datasets[name])
        previous_counts = {table: manifest["read"] for table, manifest in cache.load_manifest().items()}
        with _RefreshProgress(name, previous_counts) as progress:
            cache.refresh_tables(
                cache.list_event_tables() if "all" in (table or ()) else table or (), progress.advance_table
            )
        for table_name, manifest in cache.load_manifest().items():
            previous_note = f" (before: {previous_counts[table_name]:,})" if table_name in previous_counts else ""
            print_stdout(f"{name}: {manifest['read']:,} in the table {table_name}{previous_note}")
    if node.request_repository.list_in_state("pending", "approved", "ready"):
        print_stdout("Open studies and analyses keep the data that they began with.")


class _RefreshProgress(Progress):
    """Progress bars for a dataset and its tables.

    A source does not report its size, so totals come from the previous refresh. A bar with no total pulses.
    """

    def __init__(self, dataset: str, previous_counts: dict[str, int]) -> None:
        columns = TextColumn("{task.description}"), BarColumn(), "{task.completed:,.0f}", TimeElapsedColumn()
        console = Console(stderr=True)
        super().__init__(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._previous_counts = previous_counts
        self._task_ids_by_table: dict[str, TaskID] = {}
        self.add_task(f"Reading {dataset}", total=sum(previous_counts.values()) or None)

    def advance_table(self, table: str, increment: int) -> None:
        if table not in self._task_ids_by_table:
            self._task_ids_by_table[table] = self.add_task(f"  {table}", total=self._previous_counts.get(table))
        for task_id in (self.task_ids[0], self._task_ids_by_table[table]):
            self.advance(task_id, increment)
