"""Apply a released model to the rows of a table."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd
lazy import pyarrow as pa

from wardstar.data.cohorts.cohort import Cohort, Mask
from wardstar.errors import InvalidInputError, SiteRefusedError
from wardstar.spec.analysis import Analysis
from wardstar_methods.learning.data.examples import Examples, InputEncoder
from wardstar_methods.learning.model_file import MODEL_FILE_NAME, ModelCard, ModelFile
from wardstar_methods.learning.models.factory import Model
from wardstar_methods.learning.models.pytorch.model import get_model_code
from wardstar_methods.learning.models.pytorch.packing import read_source
from wardstar_methods.learning.models.pytorch.state_file import CARD_KEY, StateFile
from wardstar_methods.learning.models.tasks import Regression
from wardstar_methods.learning.strategies.local_training import Vector
lazy from wardstar.data.cohorts.encoding import encode_table
lazy from wardstar.data.readers.values import normalize_column_name
lazy from wardstar_methods.learning.inference.pytorch_loading import load_torch_model

_MIN_OTHER_FRACTION = 0.01
"""The fraction of training rows at the "other" level above which the model is considered to have learnt it."""


def to_arrow_table(frame: Any) -> pa.Table:
    """Convert a pandas or Arrow table to an Arrow table with normalised column names.

    Raise InvalidInputError for any other type.
    """
    if isinstance(frame, pd.DataFrame):
        # Arrow rejects columns that mix numbers and text. Wardstar parses each cell separately, so text is enough.
        stringified = frame.astype({name: "str" for name, dtype in frame.dtypes.items() if dtype == "object"})
        table = pa.Table.from_pandas(stringified, preserve_index=False)
    elif isinstance(frame, pa.Table):
        table = frame
    else:
        raise InvalidInputError.for_field(
            "frame", "must be a pandas or Arrow table; read a file with `pandas.read_csv`"
        )
    return table.rename_columns([normalize_column_name(name) for name in table.column_names])


def _load_model(model: str | Path | bytes, code: str | Path | None) -> tuple[ModelCard, Model, Vector]:
    if not isinstance(model, bytes):
        model = Path(model, MODEL_FILE_NAME) if Path(model).is_dir() else Path(model)
        if not model.is_file():
            raise InvalidInputError.for_field(
                "model", f"there is no file {model}; give the directory of `--out`, or its {MODEL_FILE_NAME}"
            )
    if code is None:
        file = ModelFile.from_bytes(model if isinstance(model, bytes) else model.read_bytes())
        return file.card, file.build_unscaled_model(), file.build_unscaled_model().from_tensors(file.tensors)
    if isinstance(model, bytes):
        raise InvalidInputError.for_field("model", "with `code`, give the file's path")
    if not isinstance(code, str | Path):
        raise InvalidInputError.for_field("code", "must be the path of the model's .py file")
    _verify_source_digest(model, Path(code))
    return load_torch_model(model, Path(code))


def _verify_source_digest(model: Path, path: Path) -> None:
    """Raise InvalidInputError unless the source at `path` is the one that was trained. Call this before executing it.

    Different code with the same layers would load the weights, and silently predict something else.
    """
    card = ModelCard.from_json(StateFile(model).metadata.get(CARD_KEY, ""))
    code = get_model_code(card.params.model_copy(update={"source": read_source(path)}))
    if not code or code.digest != card.code:
        raise InvalidInputError.for_field(
            "code", "differs from the source that was trained; give the file that `train` used"
        )


def _find_unknown_level_rows(cohort: Cohort, card: ModelCard) -> Mask:
    """Return a mask of the rows with an unknown level that the model did not learn, and warn of all unknown levels.

    A miscoded level would otherwise be treated as the most frequent one. A factorisation is exempt: it expects new
    items.
    """
    mask = np.zeros(len(cohort.patient), bool)
    for name in card.params.features:
        levels = card.variables[name].levels
        if levels and card.params.rank is None and (unknown := cohort.columns[name] == len(levels)).any():
            summary = card.summaries[name]
            is_learnt = summary.mean[-1] > max(_MIN_OTHER_FRACTION, 3 * summary.noise)
            consequence = 'count as "other"' if is_learnt else "get no prediction"
            level_list = ", ".join(levels[:10])
            warnings.warn(
                f"{unknown.sum():,} rows {consequence}, as `{name}` is none of its levels: {level_list}", stacklevel=3
            )
            mask |= unknown & (not is_learnt)
    return mask


def predict(
    model: str | Path | bytes, frame: Any, *, patient: str | None = None, code: str | Path | None = None
) -> pd.Series | pd.DataFrame:
    """Return a released model's prediction for each row of a pandas or Arrow table, with the table's index.

    The prediction is the target's value, the probability of the second of two levels, or one probability column per
    level. A row with a missing feature, or with a level that the model did not learn, gets NaN.

    A factorisation needs the name of the `patient` column. It fits each patient on their rows that have a target, and
    predicts all rows. A custom PyTorch model needs the path of its weights, and as `code` the path of the exact source
    that was trained.
    """
    card, loaded_model, weights = _load_model(model, code)
    params, variables = card.params, card.variables
    if loaded_model.has_patient_factors != (patient is not None):
        raise InvalidInputError.for_field(
            "patient", "names the column of users for a factorisation, and for no other model"
        )
    table = to_arrow_table(frame)
    analysis = Analysis(method="train", variables=variables, rows_per_patient=100_000)
    required_columns = [*params.features, params.target] if patient else params.features
    try:
        prepared = encode_table(table, patient and normalize_column_name(patient), analysis, required_columns)
    except SiteRefusedError as refusal:
        raise InvalidInputError(str(refusal)) from None

    cohort = prepared.cohort
    rows = np.flatnonzero(
        cohort.has_values()[: len(params.features)].all(axis=0) & ~_find_unknown_level_rows(cohort, card)
    )
    rows = rows[np.argsort(cohort.patient[rows], kind="stable")]
    target = cohort.columns[params.target][rows] if patient else np.zeros(len(rows))
    numeric_values, indicators = InputEncoder(params.features, variables).read_features(cohort, rows)
    examples = Examples(cohort.patient[rows], numeric_values, indicators, target, np.zeros(len(rows), np.int8))
    outputs = loaded_model.compute_outputs(weights, examples, examples.select_rows(~np.isnan(target)))
    task = loaded_model.task

    predicted = np.full((table.num_rows, task.output_count), np.nan)
    predicted[prepared.table_rows[rows]] = (
        task.centre + task.sd * outputs if isinstance(task, Regression) else task.compute_probabilities(outputs)
    )
    index = getattr(frame, "index", None)
    if task.output_count == 1:
        return pd.Series(predicted[:, 0], index, name=params.target)
    return pd.DataFrame(predicted, index, list(variables[params.target].levels or ()))
