"""Dense networks with ReLU activations: linear, logistic and softmax regression, and the MLP."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from wardstar.privacy.products import Factors, Products
from wardstar.typing import Floats
from wardstar_methods.learning.data.examples import Examples, Indices, InputEncoder
from wardstar_methods.learning.data.splits import DataSplit
from wardstar_methods.learning.models.config import (
    VALIDATION_FIELD_COUNT,
    VALIDATION_SCALE,
    ModelConfig,
    encode_validation_loss,
)
from wardstar_methods.learning.models.tasks import Regression, Task
from wardstar_methods.learning.strategies.local_training import Vector


def compute_layer_shapes(input_count: int, hidden: Sequence[int], output_count: int) -> tuple[tuple[int, int], ...]:
    """Return the shape of each layer's weight matrix, whose last column is the bias."""
    return tuple((fan_out, fan_in + 1) for fan_in, fan_out in pairwise((input_count, *hidden, output_count)))


class DenseNetwork:
    """A dense network over standardised inputs, whose weights are one flat vector."""

    has_patient_factors = False

    def __init__(self, inputs: InputEncoder, task: Task, model_config: ModelConfig) -> None:
        self.task = task
        self.shapes = compute_layer_shapes(inputs.width, model_config["hidden"], task.output_count)
        self.size = sum(rows * columns for rows, columns in self.shapes)
        self._inputs = inputs
        self._config = model_config
        self._max_width = max(map(max, self.shapes))

    def initialize_weights(self, rng: np.random.Generator, proportions: Floats) -> Vector:
        """Return initial weights that approximately predict the target's pooled mean or level `proportions`."""
        weights = np.zeros(self.size)
        *hidden, last = self._get_layer_views(weights)
        mean_squared_norm = self._config["energy"]
        for layer in hidden:
            layer[:, :-1] = rng.normal(0, math.sqrt(1 / mean_squared_norm), layer[:, :-1].shape)
            mean_squared_norm = len(layer) / 2
        if hidden:
            last[:, :-1] = rng.normal(0, math.sqrt(0.1 / mean_squared_norm), last[:, :-1].shape)
        if not isinstance(self.task, Regression):
            logits = np.log(np.maximum(proportions[: self.task.level_count], 0.005))
            last[:, -1] = np.diff(logits) if self.task.output_count == 1 else logits - logits.mean()
        return weights

    def compute_outputs(self, weights: Vector, examples: Examples, known_examples: Examples) -> Floats:
        """Return the outputs for `examples`. Only a factorisation uses `known_examples`."""
        parts = [
            self._run_forward(weights, self._build_design_matrix(block))[-1]
            for block in examples.iter_blocks(self._max_width)
        ]
        return np.concatenate([np.empty((0, self.task.output_count)), *parts])

    def simulate_outputs(self, weights: Vector, rng: np.random.Generator) -> Floats:
        """Return the outputs for random rows whose features are independent and have the pooled variances."""
        proportions, numeric_count = self._config["centre"], len(self._inputs.numeric_columns)
        standard_deviations = np.append(
            np.ones(numeric_count), np.sqrt(proportions[numeric_count:]) * self._config["scale"][numeric_count:]
        )
        inputs = rng.standard_normal((512, len(standard_deviations))) * standard_deviations
        for column_slice in map(self._inputs.column_slices.__getitem__, self._inputs.levels):
            inputs[:, column_slice] -= inputs[:, column_slice].sum(axis=1, keepdims=True) * proportions[column_slice]
        return self._run_forward(weights, np.column_stack([inputs, np.ones(len(inputs))]))[-1]

    def compute_gradient(self, weights: Vector, batch: Examples) -> tuple[Vector, float]:
        """Return the gradient and the loss, both summed over the rows of `batch`."""
        total, loss = np.zeros(self.size), 0.0
        for block in batch.iter_blocks(self._max_width):
            losses, factors = self._run_backward(weights, block)
            loss += float(losses.sum())
            for layer, (errors, inputs) in zip(self._get_layer_views(total), factors, strict=True):
                layer += errors.T @ inputs
        return total, loss

    def compute_penalty_gradient(self, weights: Vector) -> Vector:
        """Return the gradient of the L2 penalty, which excludes the biases."""
        penalty = self._config["l2"] * weights
        for layer in self._get_layer_views(penalty):
            layer[:, -1] = 0
        return penalty

    def build_layout(self, clip: float) -> Products:
        """Return the layout of `compute_contributions`, clipped per patient to the norm `clip`."""
        return Products((*self.shapes, (VALIDATION_FIELD_COUNT, 1)), clip)

    def compute_contributions(
        self, weights: Vector, examples: Examples, clip: float
    ) -> Iterator[tuple[Indices, list[Factors]]]:
        """Yield each block's patient indices and per-row gradient factors. Held-out rows contribute only their loss."""
        for block in examples.iter_blocks(self._max_width):
            with np.errstate(all="ignore"):
                losses, factors = self._run_backward(weights, block)
                held_out = block.split != DataSplit.TRAIN
                for errors, _ in factors:
                    errors[held_out] = 0
                validation_entries = np.zeros((len(block), VALIDATION_FIELD_COUNT))
                validation_entries[held_out] = (
                    clip
                    * VALIDATION_SCALE
                    * encode_validation_loss(block.patient[held_out], losses[held_out], self.task)
                )
            yield block.patient, [*factors, (validation_entries, np.ones((len(block), 1)))]

    def to_tensors(self, weights: Vector) -> dict[str, Floats]:
        """Return tensors in the format of torch.nn.Linear.

        The standardisation is folded in, so that they apply to raw values.
        """
        centre, scale, alias = (self._config["centre"], self._config["scale"], self._config["alias"])
        layers = self._get_layer_views(weights.copy())
        first, last = layers[0], layers[-1]
        first[:, -1] -= first[:, :-1] @ (centre * scale)
        first[:, :-1] = (first[:, :-1] * scale)[:, alias]
        if isinstance(self.task, Regression):
            last *= self.task.sd
            last[:, -1] += self.task.centre
        return {
            f"layers.{index}.{name}": np.ascontiguousarray(part)
            for index, layer in enumerate(layers)
            for name, part in (("weight", layer[:, :-1]), ("bias", layer[:, -1]))
        }

    def from_tensors(self, tensors: Mapping[str, Floats]) -> Vector:
        """Return the weight vector for `tensors`, as written by `to_tensors`, under this model's standardisation."""
        weights = np.zeros(self.size)
        layers = self._get_layer_views(weights)
        for index, layer in enumerate(layers):
            layer[:, :-1], layer[:, -1] = tensors[f"layers.{index}.weight"], tensors[f"layers.{index}.bias"]
        first, last = layers[0], layers[-1]
        if isinstance(self.task, Regression):
            last[:, -1] -= self.task.centre
            last /= self.task.sd
        first[:, -1] += first[:, :-1] @ self._config["centre"]
        first[:, :-1] /= self._config["scale"]
        return weights

    def _run_forward(self, weights: Vector, inputs: Floats) -> list[Floats]:
        """Return the inputs of each layer, followed by the network's outputs."""
        *hidden, last = self._get_layer_views(weights)
        layer_inputs = [inputs]
        for layer in hidden:
            activations = np.ones((len(inputs), len(layer) + 1))
            np.maximum(layer_inputs[-1] @ layer.T, 0, out=activations[:, :-1])
            layer_inputs.append(activations)
        return [*layer_inputs, layer_inputs[-1] @ last.T]

    def _run_backward(self, weights: Vector, block: Examples) -> tuple[Floats, list[Factors]]:
        *layer_inputs, outputs = self._run_forward(weights, self._build_design_matrix(block))
        losses, errors = self.task.compute_loss_and_gradient(outputs, block.target)
        factors = [(errors, layer_inputs[-1])]
        for layer, activations, previous_inputs in zip(
            self._get_layer_views(weights)[:0:-1], layer_inputs[:0:-1], layer_inputs[-2::-1], strict=True
        ):
            errors = (errors @ layer[:, :-1]) * (activations[:, :-1] > 0)
            factors.insert(0, (errors, previous_inputs))
        return losses, factors

    def _build_design_matrix(self, block: Examples) -> Floats:
        model_config = self._config
        indicators = model_config["alias"][block.indicators]
        return self._inputs.build_design_matrix(
            block.numeric_values, indicators, model_config["centre"], model_config["scale"]
        )

    def _get_layer_views(self, weights: Vector) -> list[Floats]:
        """Return each layer's matrix as a view of `weights`."""
        layers, start = [], 0
        for rows, columns in self.shapes:
            layers.append(np.asarray(weights[start : (start := start + rows * columns)], float).reshape(rows, columns))
        return layers
