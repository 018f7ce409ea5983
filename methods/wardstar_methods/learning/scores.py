"""Evaluation metrics on held-out rows, computed from summed losses and summed histograms of the model's outputs."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from pydantic import BaseModel

from wardstar.privacy.layouts import Entries, Layout, Total
from wardstar.typing import Floats
from wardstar_methods.learning.data.examples import Indices
from wardstar_methods.learning.models.tasks import Classification, CustomLoss, Regression, Targets, Task

_MAX_CURVES = 20
_CALIBRATION_GROUP_COUNT = 10
_TOTAL_BOUND = 2.0**31

_SUM_COUNT = 5
"""The scalar sums: rows, loss, two task-specific metrics and, in an exact analysis, patients."""
_SUM_WEIGHTS = np.array([0.7, 0.7, 0.5, 0.3, 0])
_HISTOGRAMS_PER_CURVE = 5
"""Per bin: negative rows, positive rows, summed predictions and, if exact, negative and positive patients."""
_HISTOGRAM_WEIGHTS = np.array([1, 1, 0.5, 0, 0])


class CalibrationGroup(BaseModel):
    """The mean predicted risk and the observed outcome rate in one range of predicted risk."""

    rows: float
    predicted: float
    observed: float
    noise: float = 0.0
    """The standard deviation of the privacy noise in `observed`."""


class Scores(BaseModel):
    """A model's metrics on held-out rows. Those that do not apply to the task are None."""

    rows: int
    loss: float
    """The cross-entropy, or the mean squared error."""
    accuracy: float | None = None
    auc: float | None = None
    """For more than two levels, the mean of the one-versus-rest AUCs."""
    rmse: float | None = None
    mae: float | None = None
    r2: float | None = None
    """The baseline is a constant prediction of the training mean."""
    calibration: list[CalibrationGroup] = []
    noise: dict[str, float] = {}
    """The standard deviation of the privacy noise in `loss` and `auc`."""


class ScoreCodec:
    """Encodes a site's predictions as summable statistics, and decodes their sum into Scores.

    `clip` is set for a private sum, in which each per-row metric is mapped into [-1, 1]. `edges` holds one row of bin
    edges, in log odds, per output. It has no rows if no histograms are needed.
    """

    def __init__(self, task: Task, clip: float | None, edges: Floats) -> None:
        self._task = task
        self._clip = clip
        # With unsorted edges, np.searchsorted's result for one row would depend on the previous row.
        self._edges = np.sort(np.asarray(edges, np.float64), axis=1)
        self._curve_count = len(edges)
        self._bin_count = self._edges.shape[1] + 1
        self._width = _SUM_COUNT + self._curve_count * _HISTOGRAMS_PER_CURVE * self._bin_count
        self._caps = np.array([task.loss_cap, *((3, task.loss_cap) if isinstance(task, Regression) else (1, 1))])
        histogram_weights = np.tile(_HISTOGRAM_WEIGHTS.repeat(self._bin_count), self._curve_count) / math.sqrt(
            max(self._curve_count, 1)
        )
        self._weights = np.append(_SUM_WEIGHTS, histogram_weights)
        self._max_row_norm = math.sqrt((_SUM_WEIGHTS**2).sum() + (1.1 if self._curve_count else 0))

    @property
    def layout(self) -> Layout:
        """The layout of the output of `encode`: a site total if exact, and otherwise clipped per-patient entries."""
        return (
            Total(self._width, _TOTAL_BOUND)
            if self._clip is None
            else Entries(self._width, self._clip * self._max_row_norm)
        )

    def encode(self, patient: Indices, outputs: Floats, target: Targets) -> Any:
        """Return a site's contribution for the model's `outputs`, in the shape of `layout`."""
        with np.errstate(all="ignore"):
            outputs = np.clip(np.nan_to_num(outputs), -1e6, 1e6)
            metrics = self._compute_row_metrics(outputs, target)
        if self._clip is not None:
            metrics = 2 * np.fmin(metrics / self._caps, 1) - 1
        columns = [np.broadcast_to(np.arange(_SUM_COUNT), (len(patient), _SUM_COUNT))]
        values = [np.column_stack([np.ones(len(patient)), metrics, _flag_first_occurrences(patient)])]
        if self._curve_count and isinstance(self._task, Classification):
            probabilities, labels = self._task.compute_probabilities(outputs), self._task.encode_labels(target)
            for curve, odds in enumerate(compute_log_odds(self._task, outputs).T):
                label = labels[:, curve].astype(np.intp)
                cell = (
                    _SUM_COUNT
                    + curve * _HISTOGRAMS_PER_CURVE * self._bin_count
                    + np.searchsorted(self._edges[curve], odds)
                )
                columns.append(
                    cell[:, None] + self._bin_count * np.column_stack([label, np.full_like(label, 2), 3 + label])
                )
                values.append(
                    np.column_stack(
                        [np.ones(len(label)), probabilities[:, curve], _flag_first_occurrences(2 * patient + label)]
                    )
                )
        column, value = np.hstack(columns), np.hstack(values)
        if self._clip is None:
            return np.clip(
                np.bincount(column.ravel(), np.nan_to_num(value).ravel(), self._width), -_TOTAL_BOUND, _TOTAL_BOUND
            )
        return patient[:, None], column, value * self._weights[column]

    def decode(self, summed: Floats, variance: float, min_cohort: int) -> Scores | None:
        """Return the scores for the pooled sum `summed`, whose noise has per-entry `variance`.

        Return None if an exact result would cover fewer than `min_cohort` patients.
        """
        task, sigma = self._task, math.sqrt(variance)
        if self._clip is not None:
            summed = np.divide(summed, self._weights, out=np.zeros(self._width), where=self._weights > 0)
        elif summed[_SUM_COUNT - 1] < max(min_cohort, 1):
            return None
        row_count = max(summed[0], sigma, 1)
        loss, first_metric, second_metric = summed[1:4] / row_count
        noise = {}
        if self._clip is not None:
            loss_noise_sd = sigma / row_count * math.hypot(1 / _SUM_WEIGHTS[1], min(abs(loss), 1) / _SUM_WEIGHTS[0])
            noise["loss"] = loss_noise_sd * task.loss_cap / 2 * task.loss_unit
            loss, first_metric, second_metric = np.clip((summed[1:4] / row_count + 1) / 2, 0, 1) * self._caps
        scores = Scores(rows=round(max(summed[0], 0)), loss=loss * task.loss_unit, noise=noise)
        if isinstance(task, CustomLoss):
            return scores
        if isinstance(task, Regression):
            scores.rmse, scores.mae = math.sqrt(scores.loss), first_metric * task.sd
            scores.r2 = 1 - loss / second_metric if second_metric else None
            return scores
        scores.accuracy = first_metric
        histograms = summed[_SUM_COUNT:].reshape(self._curve_count, _HISTOGRAMS_PER_CURVE, self._bin_count)
        if self._clip is None:
            # Drop the curve of a level with fewer than `min_cohort` positive or negative patients.
            histograms = histograms[(histograms[:, 3:].sum(axis=2) >= max(min_cohort, 1)).all(axis=1)]
        if len(histograms):
            sigma *= math.sqrt(self._curve_count)
            auc_estimates = [_compute_auc(histogram[0], histogram[1], sigma) for histogram in histograms]
            aucs, auc_noise_sds = np.array(auc_estimates).T
            scores.auc = float(aucs.mean())
            if sigma:
                scores.noise["auc"] = float(np.linalg.norm(auc_noise_sds)) / len(histograms)
            if self._curve_count == 1:
                assert isinstance(task, Classification)
                risk_edges = np.concatenate([[0], task.compute_probabilities(self._edges[0]), [1]])
                scores.calibration = _compute_calibration(
                    histograms[0], risk_edges, min_cohort if self._clip is None else 0, sigma
                )
        return scores

    def _compute_row_metrics(self, outputs: Floats, target: Targets) -> Floats:
        task = self._task
        losses, errors = task.compute_loss_and_gradient(outputs, target)
        if isinstance(task, Regression):
            return np.column_stack([losses, np.abs(errors[:, 0]), task.standardize_target(target) ** 2 / 2])
        predicted_level = outputs[:, 0] > 0 if task.output_count == 1 else outputs.argmax(axis=1)
        return np.column_stack([losses, predicted_level == target, np.full(len(losses), 0.5)])


def has_roc_curves(task: Task) -> bool:
    """Return whether `task` is a classification with at most `_MAX_CURVES` outputs."""
    return isinstance(task, Classification) and task.output_count <= _MAX_CURVES


def build_exact_edges(curve_count: int) -> Floats:
    """Return bin edges that are fine enough for the binned AUC to match the row-level AUC to about 1e-4."""
    return np.tile(np.sinh(np.linspace(-4, 4, 4095)), (curve_count, 1))


def compute_log_odds(task: Classification, outputs: Floats) -> Floats:
    """Return the one-versus-rest log odds of each output's level."""
    if task.output_count == 1:
        return outputs
    probabilities = np.clip(task.compute_probabilities(outputs), 1e-15, 1 - 1e-15)
    return np.log(probabilities / (1 - probabilities))


def _flag_first_occurrences(groups: Indices) -> Floats:
    flags = np.zeros(len(groups))
    flags[np.unique(groups, return_index=True)[1]] = 1
    return flags


def _compute_auc(negative_counts: Floats, positive_counts: Floats, sigma: float) -> tuple[float, float]:
    """Return the AUC, counting pairs in the same bin as ties, and the standard deviation of its noise."""
    negatives, positives = (max(counts.sum(), sigma, 1e-9) for counts in (negative_counts, positive_counts))
    below = (np.cumsum(negative_counts) - negative_counts / 2 + (negatives - negative_counts.sum()) / 2) / negatives
    above = (
        np.cumsum(positive_counts[::-1])[::-1] - positive_counts / 2 + (positives - positive_counts.sum()) / 2
    ) / positives
    auc = float(np.clip(0.5 + positive_counts @ (below - 0.5) / positives, 0, 1))
    sensitivities = np.append((below - auc) / positives, (above - auc) / negatives)
    return auc, min(sigma * float(np.linalg.norm(sensitivities)), 0.5)


def _compute_calibration(
    histogram: Floats, risk_edges: Floats, min_patient_count: int, sigma: float
) -> list[CalibrationGroup]:
    """Return deciles of predicted risk.

    They are merged until each is well above the noise and has `min_patient_count` patients with each outcome.

    `risk_edges` are the bin edges, as probabilities.
    """
    cumulative = np.cumsum(np.pad(histogram, ((0, 0), (1, 0))), axis=1)
    cumulative_rows, bin_count, ends = cumulative[0] + cumulative[1], histogram.shape[1], [0]
    deciles = np.floor(cumulative_rows / max(cumulative_rows[-1], 1) * _CALIBRATION_GROUP_COUNT + 1e-9)

    def is_large_enough(start: int, end: int) -> bool:
        rarer_outcome_count = (cumulative[3:, end] - cumulative[3:, start]).min()
        return bool(
            cumulative_rows[end] - cumulative_rows[start] > 10 * sigma and rarer_outcome_count >= min_patient_count
        )

    def build_group(start: int, end: int) -> CalibrationGroup:
        row_count = cumulative_rows[end] - cumulative_rows[start]
        _, positive_count, predicted, *_ = cumulative[:, end] - cumulative[:, start]
        observed = float(np.clip(positive_count / row_count, 0, 1))
        noise = sigma * math.sqrt(end - start) * math.hypot(observed, 1 - observed) / row_count
        # Noise can move the mean prediction outside the group's bins, which would put the groups out of order.
        predicted = np.clip(predicted / row_count, risk_edges[start], risk_edges[end])
        return CalibrationGroup(rows=row_count, predicted=predicted, observed=observed, noise=noise)

    for end in (np.flatnonzero(np.diff(deciles) > 0) + 1).tolist():
        if is_large_enough(ends[-1], end) and is_large_enough(end, bin_count):
            ends.append(end)
    return [
        build_group(start, end)
        for start, end in pairwise([*ends, bin_count])
        if cumulative_rows[end] - cumulative_rows[start] > 10 * sigma
    ]
