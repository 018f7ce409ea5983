"""Construction of a method's cohort from a snapshot, shared by nodes and the simulator."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from wardstar.data.cohorts.derivation import Derivation
from wardstar.data.cohorts.encoding import EncodedCohort, encode_table
from wardstar.data.cohorts.patient_keys import PATIENT_KEY_COLUMN, compute_patient_keys
from wardstar.data.cohorts.predicted_columns import add_predicted_columns
from wardstar.data.fhir.patients import IDENTIFIERS_COLUMN
from wardstar.data.findings import Finding, FindingCode
from wardstar.data.opt_outs import exclude_opted_out_rows
from wardstar.data.readers.dates import DateOrder
from wardstar.data.snapshot import PATIENT_TABLE, Snapshot
from wardstar.spec.analysis import Analysis
from wardstar.spec.cohorts.definitions import EXIT_STEP_COLUMN
from wardstar.spec.cohorts.descriptions import describe_steps

type CohortEncoder = Callable[[pa.Table, str | None, CohortRequest, DateOrder | None], EncodedCohort]
"""Encodes the patient table, given its id column. The table includes the derived columns and excludes opt-outs."""


@dataclass(frozen=True)
class CohortRequest:
    """The cohort that an analysis needs at each site."""

    analysis: Analysis
    input_columns: Sequence[str]
    """The columns to encode."""
    output_columns: Sequence[str]
    """The columns of the cohort, in which predicted columns replace their models' inputs."""
    needs_keys: bool = False
    encode: CohortEncoder | None = None
    """Replaces the default encoder, which selects the rows that pass `cohort` and `where`."""


def build_cohort(
    snapshot: Snapshot,
    patient_column: str | None,
    request: CohortRequest,
    derivation: Derivation | None,
    date_order: DateOrder | None,
    opted_out: Collection[str] = (),
    keyed: bool = False,
) -> tuple[EncodedCohort, pa.Table]:
    """Return the encoded cohort for `request`, and the patient table that it was built from.

    Event records reach an analysis only through their patient's row, so excluding an opted-out row excludes them too.
    With `keyed`, the table has PATIENT_KEY_COLUMN even if the request needs no keys.
    """
    analysis = request.analysis
    derived_names = derivation.table.column_names if derivation else []
    names = [
        name
        for name in (*request.input_columns, *analysis.where, *filter(None, [patient_column]))
        if name not in derived_names
    ]
    table = snapshot.read(PATIENT_TABLE, names, optional=[IDENTIFIERS_COLUMN] * bool(opted_out))
    extra_columns = dict(zip(derived_names, derivation.table.columns, strict=True)) if derivation else {}
    if keyed or request.needs_keys:
        key_source = table if patient_column else snapshot.read(PATIENT_TABLE, snapshot.list_columns(PATIENT_TABLE))
        extra_columns[PATIENT_KEY_COLUMN] = compute_patient_keys(key_source, patient_column)
    for name, column in extra_columns.items():
        table = table.append_column(name, column)
    if patient_column:
        table = exclude_opted_out_rows(table, patient_column, opted_out)

    encoded = (request.encode or _encode_members)(table, patient_column, request, date_order)
    if derivation:
        exit_steps = table[EXIT_STEP_COLUMN].to_numpy()
        losses = [
            Finding(FindingCode.EXCLUDED_ROWS, int((exit_steps == step_index).sum()), cause=step)
            for step_index, step in enumerate(describe_steps(analysis))
        ]
        encoded = replace(encoded, findings=encoded.findings + losses + derivation.findings)
    return encoded, table


def _encode_members(
    table: pa.Table, patient_column: str | None, request: CohortRequest, date_order: DateOrder | None
) -> EncodedCohort:
    analysis = request.analysis
    has_steps = EXIT_STEP_COLUMN in table.column_names
    members = table[EXIT_STEP_COLUMN].to_numpy() == len(describe_steps(analysis)) if has_steps else None
    encoded = encode_table(
        table, patient_column, analysis, request.input_columns, date_order, members, request.needs_keys
    )
    if not analysis.predict:
        return encoded
    return replace(encoded, cohort=add_predicted_columns(encoded.cohort, analysis.predict, request.output_columns))
