"""Reproduce the test split on local data, to compare `train` with another trainer."""

from dataclasses import replace
from typing import Any

import numpy as np

from wardstar.data.cohorts.cohort import Mask
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.spec.loading import AnalysisLike, read_analysis
from wardstar_methods.learning.data.examples import find_usable_rows
from wardstar_methods.learning.data.splits import DataSplit
from wardstar_methods.learning.inference.prediction import to_arrow_table
lazy from wardstar.data.cohorts.builder import build_cohort
lazy from wardstar.data.snapshot import PATIENT_TABLE, Snapshot


def is_held_out(analysis: AnalysisLike, frame: Any) -> Mask:
    """Return, for each row of the pandas or Arrow table `frame`, whether `analysis` would put it in the test split."""
    job = ValidatedAnalysis.validate_analysis(read_analysis(analysis, sites=["all"]))
    snapshot = Snapshot({PATIENT_TABLE: to_arrow_table(frame)})
    encoded, _ = build_cohort(snapshot, job.analysis.patient, job.cohort_request, None, None)
    rows, splits = find_usable_rows(replace(encoded.cohort, params=job.params))
    held_out = np.zeros(len(frame), bool)
    held_out[encoded.table_rows[rows[splits == DataSplit.TEST]]] = True
    return held_out
