"""Per-patient hash keys that are stable across snapshots and independent of other patients."""

import numpy as np
import pyarrow as pa
lazy import pandas as pd

from wardstar.data.opt_outs import get_patient_ids
from wardstar.data.readers.values import to_strings

PATIENT_KEY_COLUMN = "\0patient"


def compute_patient_keys(table: pa.Table, patient_column: str | None) -> pa.Array:
    """Return a uint64 key for each row: the hash of its patient id.

    Without `patient_column`, hash the entire row and add its occurrence index, so that duplicate rows get distinct
    keys.
    """
    if not table.num_rows:
        return pa.array([], pa.uint64())
    if patient_column:
        ids = get_patient_ids(table, patient_column).to_pandas()
        return pa.array(pd.util.hash_pandas_object(ids, index=False))
    rows = pd.DataFrame({name: to_strings(table[name]).to_pandas() for name in sorted(table.column_names)})
    row_hashes = pd.util.hash_pandas_object(rows, index=False)
    return pa.array(row_hashes.to_numpy() + row_hashes.groupby(row_hashes).cumcount().to_numpy(np.uint64))
