"""The site's side of FedAvg and its variants. A model is accessed only as a Learner over one flat weight vector."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Protocol, TypedDict

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from wardstar.engine.local_query import Memory
from wardstar.privacy.layouts import BLOCK_SIZE, Total
from wardstar_methods.learning.params import MAX_LOCAL_EPOCHS, BaseTrainParams

Vector = NDArray[np.floating[Any]]
"""All parameters of a model, followed by its buffers, in float32 or float64."""

WeightArray = NDArray[np.float32 | np.float64]
"""A Vector in a step argument, where the engine enforces the dtype."""

PositiveInt = Annotated[int, Meta(ge=1)]

METRIC_COUNT = 4
"""The metrics after the vectors of an update: its weight, its loss, its squared norm and a failure flag."""
_INTEGER_PART_SCALE = 2.0**16
_MAX_METRIC = 2.0**20


class LocalTrainingConfig(Struct, frozen=True):
    """The hub's instructions for one round of local training."""

    epochs: Annotated[int, Meta(ge=1, le=MAX_LOCAL_EPOCHS)]
    batches: PositiveInt
    batch_size: PositiveInt | None
    sample_rate: Annotated[float, Meta(gt=0, le=1)]
    learning_rate: Annotated[float, Meta(gt=0)]
    proximal: float
    seed: tuple[int, int]
    unit: Annotated[float, Meta(gt=0)]
    """The example count that has weight 1. Normalising by it keeps a weighted update within a small fixed-point range.
    """
    buffers: Annotated[int, Meta(ge=0)]
    bound: Annotated[float, Meta(ge=16)]
    era: int
    """SCAFFOLD's control variates are reset when this value changes."""

    def get_batch_count(self, example_count: int) -> int:
        """Return the number of batches per epoch for `example_count` examples."""
        return min(example_count, -(-example_count // self.batch_size) if self.batch_size else self.batches)


class UpdateArgument(TypedDict):
    """The entries that FedAvgStrategy adds to the argument of its update step, whose argument type must extend this."""

    weights: WeightArray
    control: WeightArray | None
    """SCAFFOLD's pooled control variate."""
    work: LocalTrainingConfig


@dataclass(frozen=True)
class LocalTrainingStats:
    """The step count and loss of one round of local training."""

    step_count: int
    loss: float
    """The mean loss over the batches."""


class Learner(Protocol):
    """A model bound to the training data of one site."""

    @property
    def example_count(self) -> float:
        """The site's example count, n_k. In a private analysis it must already be noisy."""

    def fit(self, weights: Vector, config: LocalTrainingConfig, correction: Vector | None) -> LocalTrainingStats:
        """Train `weights` in place, as `run_sgd` does. `correction` is SCAFFOLD's term to add to each gradient."""


def run_sgd(
    weights: Vector,
    config: LocalTrainingConfig,
    correction: Vector | None,
    batches: Iterable[tuple[Vector, float]],
    step: Callable[[Vector], None] | None = None,
) -> LocalTrainingStats:
    """Run local SGD on `weights` in place.

    `batches` lazily yields the gradient and loss at the current weights; the gradient is overwritten. If `step` is
    given, it applies each gradient instead of plain SGD.
    """
    parameters = weights[: len(weights) - config.buffers]
    initial_parameters = (
        parameters * 1 if config.proximal else None
    )  # Multiplying copies both numpy arrays and torch tensors.
    step_count, total_loss = 0, 0.0
    for gradient, loss in batches:
        if correction is not None:
            gradient += correction
        if initial_parameters is not None:
            for block in iter_block_slices(len(initial_parameters)):
                gradient[block] += config.proximal * (parameters[block] - initial_parameters[block])
        if step:
            step(gradient)
        else:
            gradient *= config.learning_rate
            parameters -= gradient
        step_count, total_loss = step_count + 1, total_loss + loss
    return LocalTrainingStats(step_count, total_loss / max(step_count, 1))


def iter_shuffled_batches(
    group_ids: NDArray[np.intp], batch_count: int, config: LocalTrainingConfig
) -> Iterator[NDArray[np.intp]]:
    """Yield the row indices of `batch_count` random batches per epoch.

    Rows with the same group id stay in one batch. `group_ids` must be sorted, and count from 0.
    """
    rng = np.random.default_rng(config.seed)
    for _ in range(config.epochs):
        batch_ids = (rng.permutation(group_ids[-1] + 1) % batch_count)[group_ids]
        yield from np.split(np.argsort(batch_ids, kind="stable"), np.cumsum(np.bincount(batch_ids))[:-1])


def iter_block_slices(size: int) -> Iterator[slice]:
    """Yield slices that cover `size` entries in blocks, so that a large model needs no full-size temporary array."""
    return (slice(start, min(start + BLOCK_SIZE, size)) for start in range(0, size, BLOCK_SIZE))


def build_update_layout(variables: object, argument: UpdateArgument) -> Total:
    """Return the layout of the vector that `compute_local_update` returns."""
    weights, control = argument["weights"], argument["control"]
    width = len(weights) + (0 if control is None else len(control)) + 2 * METRIC_COUNT
    return Total(width, argument["work"].bound, 2.0**-20 if weights.dtype == np.float32 else 2.0**-32)


def compute_local_update(
    learner: Learner, argument: UpdateArgument, approved_params: BaseTrainParams, memory: Memory
) -> Vector:
    """Train locally, and return the parameter change, new buffers, SCAFFOLD control change and metrics, all weighted.

    An update that is not finite or exceeds the bound is replaced by zeros with weight 0 and the failure flag set.
    """
    # Use the approved epoch count, so that the hub cannot extend a site's work.
    config = replace(argument["work"], epochs=approved_params.local_epochs or 1)
    initial_weights, pooled_control = argument["weights"], argument["control"]
    size, weight = len(initial_weights), learner.example_count / config.unit
    update = np.zeros(build_update_layout(None, argument).width, initial_weights.dtype)
    if not 0 < weight < np.inf:
        return update
    vectors, change = update[: -2 * METRIC_COUNT], update[: size - config.buffers]
    vectors[:size] = initial_weights
    control: Any = None
    if pooled_control is not None:
        control = memory["control"] if memory.get("era") == config.era else np.zeros_like(pooled_control)
    with np.errstate(all="ignore"):
        stats = learner.fit(vectors[:size], config, None if pooled_control is None else pooled_control - control)
        change -= initial_weights[: len(change)]
        squared_norm = float(change @ change)
        if pooled_control is not None:
            np.multiply(change, -1 / (config.learning_rate * max(stats.step_count, 1)), out=vectors[size:])
            vectors[size:] -= pooled_control
        limit = config.bound / max(weight, 1) * (1 - 1e-6)
        if not (-limit <= vectors.min() and vectors.max() <= limit):
            update[:] = 0
            update[-2 * METRIC_COUNT :] = _encode_metrics([0, 0, 0, 1])
            return update
    if control is not None:
        memory.update(control=control + vectors[size:], era=np.array(config.era))
    vectors *= weight
    update[-2 * METRIC_COUNT :] = _encode_metrics([weight, weight * stats.loss, weight * squared_norm, 0])
    return update


def decode_metrics(summed: Vector) -> list[float]:
    """Return the metrics from the sum of their two-word encodings."""
    integer_part, fraction = summed.reshape(2, METRIC_COUNT)
    return [float(metric) for metric in integer_part * _INTEGER_PART_SCALE + fraction]


def _encode_metrics(metrics: list[float]) -> Vector:
    """Encode each metric in two words, because a loss can be far larger than the bound on a parameter's change."""
    integer_part, fraction = np.divmod(np.clip(np.nan_to_num(metrics, nan=_MAX_METRIC), -_MAX_METRIC, _MAX_METRIC), 1)
    return np.concatenate([integer_part / _INTEGER_PART_SCALE, fraction])
