"""The dataset check of `wardstar node doctor`."""

from collections.abc import Collection
from pathlib import Path

import pyarrow.compute as pc

from wardstar.data.opt_outs import exclude_opted_out_rows, get_patient_ids
from wardstar_node.config.datasets import DatasetSettings
from wardstar_node.sources.registry import load_views, open_source


def check_source(dataset: DatasetSettings, base_directory: Path, opted_out: Collection[str] = ()) -> str:
    """Read the dataset, or a sample from a server, and return a one-line summary with no patient values.

    Raise SourceError, with a hint for the steward, if the source cannot be read.
    """
    source = open_source(dataset, base_directory)
    load_views(dataset, base_directory)
    if summary := source.probe():
        return summary
    tables = source.open_tables()
    table = tables.read_patient_table()
    findings = [f"{source.location} has {table.num_rows:,} rows and {table.num_columns} columns"]
    if dataset.patient_column is None:
        findings.append("each row counts as another patient")
        if opted_out:
            findings.append("the opt-outs CANNOT BE APPLIED, since there are no ids")
    elif table.num_columns:
        ids = get_patient_ids(table, dataset.patient_column)
        non_blank_ids = ids.filter(pc.not_equal(ids, ""))
        findings.append(f"`{dataset.patient_column}` tells {len(non_blank_ids.unique()):,} patients apart")
        if blank_count := len(ids) - len(non_blank_ids):
            findings.append(f"it is blank in {blank_count:,} rows")
        if opted_out:
            remaining_ids = get_patient_ids(
                exclude_opted_out_rows(table, dataset.patient_column, opted_out), dataset.patient_column
            )
            matched_count = len(ids.unique()) - len(remaining_ids.unique())
            findings.append(
                f"the opt-outs leave out {matched_count:,}"
                if matched_count
                else "NO opt-out matches, so check that the list holds this kind of id"
            )
    return "; ".join(filter(None, [*findings, tables.summarize()]))
