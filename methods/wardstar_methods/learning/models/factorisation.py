"""Matrix factorisation: rating = mean + item's bias + patient's bias + item's factors · patient's factors.

The weights are the item parameters. A patient's parameters are the ridge solution on that patient's training rows,
recomputed at the site when needed. They are never stored or sent, and no patient's gradient depends on another patient.
"""

from collections.abc import Mapping
from typing import cast

import numpy as np
lazy from scipy.sparse import csr_array

from wardstar.privacy.layouts import Entries
from wardstar.typing import Floats
from wardstar_methods.learning.data.examples import Examples, Indices, InputEncoder
from wardstar_methods.learning.data.splits import DataSplit
from wardstar_methods.learning.models.config import VALIDATION_FIELD_COUNT, ModelConfig, encode_validation_loss
from wardstar_methods.learning.models.tasks import Regression
from wardstar_methods.learning.strategies.local_training import Vector

# These two bounds keep every patient's linear system solvable for any argument from the hub.
_MAX_FACTOR = 100
_MIN_RIDGE = 0.01

_BIAS_RIDGE_RATIO = 0.3
"""The ridge penalty on the biases, relative to that on the factors."""
_VALIDATION_SCALE = 0.35
"""A patient has both held-out rows and a gradient, which share one clip norm."""


class Factorisation:
    """A matrix factorisation whose weight vector holds each item's factors and bias."""

    has_patient_factors = True

    def __init__(self, inputs: InputEncoder, task: Regression, model_config: ModelConfig) -> None:
        self.task = task
        self._shape = inputs.width, (model_config["rank"] or 0) + 1
        self.size = self._shape[0] * self._shape[1]
        self._scale = model_config["scale"][:, None]
        self._ridge = np.fmax(model_config["l2"], _MIN_RIDGE) * np.append(
            np.ones(self._shape[1] - 1), _BIAS_RIDGE_RATIO
        )

    def initialize_weights(self, rng: np.random.Generator, proportions: Floats) -> Vector:
        """Return small random item factors and zero biases. `proportions` is not used."""
        items = rng.normal(0, 0.05, self._shape)
        items[:, -1] = 0
        return self._pack_weights(items)

    def compute_outputs(self, weights: Vector, examples: Examples, known_examples: Examples) -> Floats:
        """Return the standardised ratings of `examples`, with each patient's factors fitted on `known_examples`."""
        loadings, biases = self._unpack_items(weights)
        patients, patient_indices = np.unique(
            np.concatenate([known_examples.patient, examples.patient]), return_inverse=True
        )
        known_indices, row_indices = np.split(patient_indices, [len(known_examples)])
        factors_by_patient = self._solve_patient_factors(loadings, biases, known_examples, known_indices, len(patients))
        patient_factors = factors_by_patient[row_indices]
        item = examples.indicators[:, 0]
        outputs: Floats = (np.einsum("ij,ij->i", patient_factors, loadings[item]) + biases[item])[:, None]
        return outputs

    def compute_gradient(self, weights: Vector, batch: Examples) -> tuple[Vector, float]:
        """Return the gradient and the loss, both summed over the rows of `batch`."""
        losses, columns, values = self._compute_row_gradients(weights, batch)
        return np.bincount(columns.ravel(), values.ravel(), self.size).astype(float), float(losses.sum())

    def compute_penalty_gradient(self, weights: Vector) -> Vector:
        """Return the gradient of the ridge penalty on the item parameters."""
        penalty: Vector = (self._ridge * self._scale**2 * weights.reshape(self._shape)).ravel()
        return penalty

    def build_layout(self, clip: float) -> Entries:
        """Return the layout of `compute_contributions`, clipped per patient to the norm `clip`."""
        return Entries(self.size + VALIDATION_FIELD_COUNT, clip, clip * 2.0**-24)

    def compute_contributions(
        self, weights: Vector, examples: Examples, clip: float
    ) -> tuple[Indices, Indices, Floats]:
        """Return the patient, column and value of each sparse entry.

        Training rows contribute their gradients, and held-out rows their losses.
        """
        train = examples.select_rows(examples.split == DataSplit.TRAIN)
        held_out = examples.select_rows(examples.split != DataSplit.TRAIN)
        with np.errstate(all="ignore"):
            _, columns, values = self._compute_row_gradients(weights, train)
            losses, _ = self.task.compute_loss_and_gradient(
                self.compute_outputs(weights, held_out, train), held_out.target
            )
            validation_entries = clip * _VALIDATION_SCALE * encode_validation_loss(held_out.patient, losses, self.task)
        return (
            np.append(train.patient.repeat(self._shape[1]), held_out.patient.repeat(VALIDATION_FIELD_COUNT)),
            np.append(columns, np.tile(self.size + np.arange(VALIDATION_FIELD_COUNT), len(held_out))),
            np.append(values, validation_entries),
        )

    def to_tensors(self, weights: Vector) -> dict[str, Floats]:
        """Return the item factors and biases, and the target's centre and standard deviation."""
        loadings, biases = self._unpack_items(weights)
        return {
            "items.factors": np.ascontiguousarray(loadings[:, :-1]),
            "items.bias": np.ascontiguousarray(biases),
            "target.standard": np.array([self.task.centre, self.task.sd]),
        }

    def from_tensors(self, tensors: Mapping[str, Floats]) -> Vector:
        """Return the weight vector for `tensors`, as written by `to_tensors`, under this model's standardisation."""
        centre, sd = tensors["target.standard"]
        biases = self.task.standardize_target(centre + sd * tensors["items.bias"])
        return self._pack_weights(np.column_stack([tensors["items.factors"], biases]))

    def _pack_weights(self, items: Floats) -> Vector:
        weights: Vector = np.divide(items, self._scale, out=np.zeros(self._shape), where=self._scale != 0).ravel()
        return weights

    def _unpack_items(self, weights: Vector) -> tuple[Floats, Floats]:
        """Return each item's loadings on a patient's factors and bias, and the item biases."""
        items = np.clip(np.nan_to_num(weights.reshape(self._shape) * self._scale), -_MAX_FACTOR, _MAX_FACTOR)
        biases = items[:, -1].copy()
        items[:, -1] = 1
        return cast(tuple[Floats, Floats], (items, biases))

    def _compute_row_gradients(self, weights: Vector, rows: Examples) -> tuple[Floats, Indices, Floats]:
        """Return each row's loss, and the columns and values of its gradient.

        The patient factors are at their optimum, so their dependence on the weights adds no gradient term.
        """
        loadings, biases = self._unpack_items(weights)
        patients, patient_indices = np.unique(rows.patient, return_inverse=True)
        factors_by_patient = self._solve_patient_factors(loadings, biases, rows, patient_indices, len(patients))
        patient_factors = factors_by_patient[patient_indices]
        item = rows.indicators[:, 0]
        outputs = np.einsum("ij,ij->i", patient_factors, loadings[item]) + biases[item]
        losses, errors = self.task.compute_loss_and_gradient(outputs[:, None], rows.target)
        patient_factors[:, -1] = 1
        width = self._shape[1]
        return losses, item[:, None] * width + np.arange(width), errors * self._scale[item] * patient_factors

    def _solve_patient_factors(
        self, loadings: Floats, biases: Floats, rows: Examples, patient_indices: Indices, patient_count: int
    ) -> Floats:
        items, item = np.unique(rows.indicators[:, 0], return_inverse=True)
        loadings, width = loadings[items], self._shape[1]
        ends = np.searchsorted(patient_indices, np.arange(patient_count + 1))

        def sum_by_patient(values: Floats, columns: Floats) -> Floats:
            return np.asarray(csr_array((values, item, ends), (patient_count, len(items))) @ columns)

        outer_products = (loadings[:, :, None] * loadings[:, None, :]).reshape(len(items), width**2)
        gram_matrices = sum_by_patient(np.ones(len(rows)), outer_products).reshape(
            patient_count, width, width
        ) + np.diag(self._ridge)
        right_hand_sides = sum_by_patient(self.task.standardize_target(rows.target) - biases[items][item], loadings)
        return np.asarray(np.linalg.solve(gram_matrices, right_hand_sides[:, :, None])[:, :, 0], float)
