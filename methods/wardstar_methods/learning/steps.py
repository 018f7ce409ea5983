"""The site-side steps of the `train` method."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from wardstar.data.cohorts.cohort import Cohort
from wardstar.engine.local_query import LocalQueryContext
from wardstar.errors import RefusalCode, SiteRefusedError
from wardstar.method import LocalStep, Step, Variables
from wardstar.privacy.layouts import Layout, Rows, Total
from wardstar.typing import Floats
from wardstar_methods.learning.argument_validation import validate_model_config, validate_vectors
from wardstar_methods.learning.data.examples import Examples, get_examples
from wardstar_methods.learning.data.splits import DataSplit, get_monitored_split
from wardstar_methods.learning.models.config import VALIDATION_FIELD_COUNT, ModelConfig
from wardstar_methods.learning.models.factory import Model, build_model
from wardstar_methods.learning.models.pytorch.model import TorchLearner, TorchModel
from wardstar_methods.learning.scores import ScoreCodec, build_exact_edges
from wardstar_methods.learning.strategies.local_training import (
    LocalTrainingConfig,
    LocalTrainingStats,
    UpdateArgument,
    Vector,
    WeightArray,
    build_update_layout,
    compute_local_update,
    iter_shuffled_batches,
    run_sgd,
)

_GRADIENT_BOUND = 2.0**32


class ModelArgument(TypedDict):
    """The model at which a step is evaluated."""

    blueprint: ModelConfig
    weights: WeightArray
    clip: float | None
    """The bound on one patient's contribution, or None in an exact analysis."""


class GradientArgument(ModelArgument):
    """The argument of `gradient_step`."""

    watches: bool
    """Whether the patients of the monitored split contribute their loss."""


class ScoresArgument(ModelArgument):
    """The argument of `scores_step`."""

    is_test: bool
    edges: Floats
    """The histogram edges in log odds, with one row per ROC curve."""


class TrainingArgument(ModelArgument, UpdateArgument):
    """The argument of `update_step`."""

    rows: float
    """The pooled number of training rows."""
    rows_each: float
    """The mean number of training rows per patient."""


def _build_approved_model(argument: ModelArgument, site: Cohort | LocalQueryContext) -> Model:
    validate_model_config(argument["blueprint"], site.params, site.variables)
    model = build_model(argument["blueprint"], site.variables)
    validate_vectors("`weights`", model.size, argument["weights"])
    if isinstance(model, TorchModel):
        if site.sandbox_worker is None:
            raise SiteRefusedError(RefusalCode.BAD_REQUEST, "the analysis has no source code for its custom model")
        model.attach_worker(site.sandbox_worker(), is_private=argument["clip"] is not None)
    return model


def compute_gradient(cohort: Cohort, argument: GradientArgument) -> Any:
    """Return the cohort's gradient at `argument["weights"]`, in the shape of the step's layout.

    With a `clip`, return per-patient gradients. Held-out patients contribute their loss instead, at no cost to the
    others.

    Without one, return the site's gradient followed by its row count, its loss, the squared norm used for the
    divergence, and a failure flag. A gradient that is not finite or exceeds the bound becomes zero, with no rows.
    """
    model, weights = _build_approved_model(argument, cohort), argument["weights"]
    if argument["clip"] is None:
        with np.errstate(all="ignore"):
            total, loss = model.compute_gradient(weights, examples := get_examples(cohort, DataSplit.TRAIN))
            if not np.abs(total).max() <= _GRADIENT_BOUND:
                return np.append(np.zeros(model.size), [0, 0, 0, 1])
            total = np.append(total, [len(examples), loss, total @ total / max(len(examples), 1), 0])
        return np.clip(np.nan_to_num(total), -_GRADIENT_BOUND, _GRADIENT_BOUND)
    splits = (DataSplit.TRAIN, get_monitored_split(cohort.params)) if argument["watches"] else (DataSplit.TRAIN,)
    return model.compute_contributions(weights, get_examples(cohort, *splits), argument["clip"])


def _build_gradient_layout(variables: Variables, argument: ModelArgument) -> Layout:
    model = build_model(argument["blueprint"], variables)
    return Total(model.size + 4, _GRADIENT_BOUND) if argument["clip"] is None else model.build_layout(argument["clip"])


def compute_scores(cohort: Cohort, argument: ScoresArgument) -> Any:
    """Return the cohort's contribution to the scores on the test split, or on the monitored split unless `is_test`."""
    model = _build_approved_model(argument, cohort)
    examples = get_examples(cohort, DataSplit.TEST if argument["is_test"] else get_monitored_split(cohort.params))
    with np.errstate(all="ignore"):
        outputs = model.compute_outputs(
            argument["weights"],
            examples,
            get_examples(cohort, DataSplit.TRAIN) if model.has_patient_factors else examples,
        )
    return build_score_codec(cohort.variables, argument).encode(examples.patient, outputs, examples.target)


def build_score_codec(variables: Variables, argument: ScoresArgument) -> ScoreCodec:
    """Return the ScoreCodec for `argument`. An exact analysis uses fixed bin edges instead of the hub's."""
    task, clip, edges = build_model(argument["blueprint"], variables).task, argument["clip"], argument["edges"]
    return ScoreCodec(task, clip, build_exact_edges(min(len(edges), task.output_count)) if clip is None else edges)


@dataclass(frozen=True)
class _ExactLearner:
    model: Model
    rows: Examples
    pooled_row_count: float

    @property
    def example_count(self) -> float:
        return len(self.rows)

    def fit(self, weights: Vector, config: LocalTrainingConfig, correction: Vector | None) -> LocalTrainingStats:
        def iter_gradients() -> Iterator[tuple[Vector, float]]:
            for batch, mean_batch_size in self._iter_batches(config):
                total, loss = self.model.compute_gradient(weights, batch)
                yield (
                    total / mean_batch_size + self.model.compute_penalty_gradient(weights) / self.pooled_row_count,
                    loss / mean_batch_size,
                )

        return run_sgd(weights, config, correction, iter_gradients())

    def _iter_batches(self, config: LocalTrainingConfig) -> Iterator[tuple[Examples, float]]:
        """Yield each batch with the mean batch size. Dividing by the mean size gives every row equal weight."""
        rows = self.rows
        group_ids = (
            np.unique(rows.patient, return_inverse=True)[1] if self.model.has_patient_factors else np.arange(len(rows))
        )
        batch_count = min(config.get_batch_count(len(rows)), group_ids[-1] + 1)
        return (
            (rows[row_indices], len(rows) / batch_count)
            for row_indices in iter_shuffled_batches(group_ids, batch_count, config)
        )


@dataclass(frozen=True)
class _PrivateLearner:
    """Runs DP-SGD, with the full noise added at this site."""

    model: Model
    query_context: LocalQueryContext
    argument: TrainingArgument

    @property
    def example_count(self) -> float:
        return float(self.query_context.memory["patients"] * self.argument["rows_each"])

    def fit(self, weights: Vector, config: LocalTrainingConfig, correction: Vector | None) -> LocalTrainingStats:
        gradient_argument = {**self.argument, "weights": weights, "watches": False}

        def iter_gradients() -> Iterator[tuple[Vector, float]]:
            for _ in range(config.epochs * config.batches):
                total = self.query_context.sampled_sum(gradient_step, gradient_argument)[:-VALIDATION_FIELD_COUNT]
                yield (
                    total / (config.sample_rate * self.example_count)
                    + self.model.compute_penalty_gradient(weights) / self.argument["rows"],
                    0.0,
                )

        step = self.model.build_optimizer_step(weights, config) if isinstance(self.model, TorchModel) else None
        return run_sgd(weights, config, correction, iter_gradients(), step)


def train_locally(query_context: LocalQueryContext, argument: TrainingArgument) -> Vector:
    """Run one round of local training, and return the site's weighted update."""
    model = _build_approved_model(argument, query_context)
    if not query_context.exact:
        return compute_local_update(
            _PrivateLearner(model, query_context, argument), argument, query_context.params, query_context.memory
        )
    rows = get_examples(query_context.exact_cohort, DataSplit.TRAIN)
    learner = (
        TorchLearner(model, rows) if isinstance(model, TorchModel) else _ExactLearner(model, rows, argument["rows"])
    )
    return compute_local_update(learner, argument, query_context.params, query_context.memory)


def flag_training_patients(cohort: Cohort, argument: None) -> Floats:
    """Return a column with 1 for each patient who has a training row, and 0 for the others."""
    return (np.bincount(get_examples(cohort, DataSplit.TRAIN).patient, minlength=cohort.size) > 0)[:, None].astype(
        float
    )


def estimate_site_weight(query_context: LocalQueryContext, argument: None) -> Floats:
    """Return the site's noisy count of training patients, n_k, and store it in `memory` for the later rounds."""
    (noisy_count,) = query_context.sum(_count_step, share=1.0)
    min_count = max(query_context.variance**0.5, 1)
    query_context.memory["patients"] = np.clip([noisy_count], min_count, _GRADIENT_BOUND)[0, ...]
    return query_context.memory["patients"].reshape(1)


_count_step = Step(
    flag_training_patients, lambda variables, argument: Rows(1), name="training_patients", argument_type=None
)
gradient_step = Step(compute_gradient, _build_gradient_layout, name="gradient", argument_type=GradientArgument)
scores_step = Step(
    compute_scores,
    lambda variables, argument: build_score_codec(variables, argument).layout,
    name="scores",
    argument_type=ScoresArgument,
)
update_step = LocalStep(train_locally, build_update_layout, name="update", argument_type=TrainingArgument)
site_weight_step = LocalStep(
    estimate_site_weight, lambda variables, argument: Total(1, _GRADIENT_BOUND), name="weigh", argument_type=None
)
