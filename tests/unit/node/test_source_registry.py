"""A new kind of source needs only `open_tables` and a registry entry."""

import pyarrow as pa
import pytest

from wardstar.data.cache import open_snapshot
from wardstar.data.sources.base import Source
from wardstar.data.tables import PlainTables
from wardstar.errors import RefusalCode, SiteRefusedError
from wardstar_node.config.datasets import SOURCE_KINDS
from wardstar_node.datasets.cache import DatasetCache
from wardstar_node.sources.check import check_source
from wardstar_node.sources.registry import SOURCE_FACTORIES


class WarehouseSource(Source):
    location = "warehouse"

    def open_tables(self, views=None):
        visits = pa.table({"id": ["a"], "date": ["2020"]})
        return PlainTables(lambda: pa.table({"id": ["a", "b"]}), {"visits": lambda: visits})


def test_every_source_kind_has_a_factory():
    assert SOURCE_FACTORIES.keys() == set(SOURCE_KINDS)


def test_registered_source_is_checked_and_cached(dataset_factory, tmp_path, monkeypatch):
    monkeypatch.setitem(SOURCE_FACTORIES, "files", lambda *_: WarehouseSource())
    dataset = dataset_factory(files="unused", patient="id")
    assert check_source(dataset, tmp_path) == (
        "warehouse has 2 rows and 1 columns; `id` tells 2 patients apart; its event tables are visits"
    )
    (output_directory := tmp_path / "snapshot").mkdir()
    DatasetCache(tmp_path, "ward", dataset).link_tables(["visits"], output_directory)
    assert open_snapshot(output_directory).read("visits", ["date"]).to_pydict() == {"date": ["2020"]}


def test_source_refuses_script_queries_by_default():
    for query in (lambda source: source.read_objects([]), lambda source: source.search_resources("Patient", ())):
        with pytest.raises(SiteRefusedError) as refusal:
            query(WarehouseSource())
        assert refusal.value.reason is RefusalCode.UNSUPPORTED
