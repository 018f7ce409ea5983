"""The `train` method: computes feature statistics, runs the rounds, evaluates the model and releases its file."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from wardstar.engine.federation import Federation
from wardstar.method import Method
from wardstar.privacy.layouts import Rows
from wardstar.typing import Floats
from wardstar_methods.learning import feature_statistics_steps, model_file, steps
from wardstar_methods.learning.adapters import BuiltInAdapter, ModelAdapter
from wardstar_methods.learning.data.examples import InputEncoder
from wardstar_methods.learning.defaults import get_max_training_rounds, resolve_settings
from wardstar_methods.learning.drift import build_column_summaries, measure_drift, resolve_warm_start_params
from wardstar_methods.learning.feature_statistics import FeatureStatistics, compute_feature_statistics
from wardstar_methods.learning.model_file import ModelCard
from wardstar_methods.learning.models.config import VALIDATION_FIELD_COUNT, ModelConfig, decode_validation_loss
from wardstar_methods.learning.models.factory import build_model, get_required_columns
from wardstar_methods.learning.models.network import DenseNetwork
from wardstar_methods.learning.models.pytorch.model import TorchModel, get_model_code
from wardstar_methods.learning.models.pytorch.packing import pack_model
from wardstar_methods.learning.models.tasks import Classification
from wardstar_methods.learning.params import TrainingSettings, TrainParams
from wardstar_methods.learning.pytorch_adapter import TorchAdapter
from wardstar_methods.learning.reporting import TrainingResult, build_outputs
from wardstar_methods.learning.scores import Scores, compute_log_odds, has_roc_curves
from wardstar_methods.learning.strategies.fedavg import FedAvgConfig, FedAvgStrategy
from wardstar_methods.learning.strategies.fedsgd import FedSgdConfig, FedSgdStrategy
from wardstar_methods.learning.strategies.local_training import Vector
from wardstar_methods.learning.strategies.loop import Strategy, TrainedModel, run_rounds

# Fractions of a private budget. The training rounds get the remainder.
_STATISTICS_SHARE = 0.06
_TEST_BUDGET_SHARE = 0.1
_SITE_WEIGHTS_SHARE = 0.02
_HISTORY_SHARE = 0.06
"""Spent only with local training. Under fedsgd, held-out patients report their loss within the gradient sum."""
_EVALUATION_ONLY_STATISTICS_SHARE = 0.25


class _TrainingRun:
    """The model and the operations on it that depend on the feature statistics."""

    def __init__(
        self,
        federation: Federation,
        params: TrainParams,
        adapter: ModelAdapter,
        statistics: FeatureStatistics,
        model_config: ModelConfig,
    ) -> None:
        model_config = adapter.build_site_config(model_config)
        self._adapter = adapter
        self.model = build_model(model_config, federation.variables)
        signature = self.model.signature if isinstance(self.model, TorchModel) else None
        self.losses_differ = bool(signature and signature.has_loss and signature.reading)
        self._federation = federation
        self._params = params
        self._statistics = statistics
        self._model_config = model_config
        self._rows_per_patient = statistics["rows"] / statistics["patients"]
        self._has_held_out_split = bool(params.patience or params.test_share)

    def initialize_weights(self) -> Vector:
        return self._adapter.initialize_weights(self.model, self._statistics)

    def build_strategy(self, settings: TrainingSettings, weights: Vector, share: float) -> Strategy:
        federation, task, row_count = self._federation, self.model.task, self._statistics["rows"]
        argument = {"blueprint": self._model_config, "clip": settings.clip}
        loss_unit = self._adapter.get_loss_unit(self.model)
        evaluation_count = math.ceil(settings.rounds / settings.evaluate_every)

        def compute_validation_loss(weights: Vector) -> dict[str, float | None]:
            scores = (
                self.evaluate_model(weights, _HISTORY_SHARE / evaluation_count, is_test=False)
                if self._has_held_out_split
                else None
            )
            return {"loss": scores.loss, "noise": scores.noise.get("loss")} if scores else {}

        def read_metrics(weights: Vector, total: Floats, variance: float) -> dict[str, float | None]:
            if not federation.exact:
                return (
                    decode_validation_loss(total[-VALIDATION_FIELD_COUNT:], math.sqrt(variance), task)
                    if self._has_held_out_split
                    else {}
                )
            means = total / max(total[-4], 1)
            gradient, (_, loss, squared_norm, _) = means[:-4], means[-4:]
            divergence = math.sqrt(max(squared_norm - gradient @ gradient, 0))
            return compute_validation_loss(weights) | {"training_loss": loss_unit * loss, "divergence": divergence}

        if settings.algorithm == "fedsgd":
            fedsgd_config = FedSgdConfig(
                steps.gradient_step,
                argument | {"watches": True},
                row_count,
                self.model.compute_penalty_gradient,
                read_metrics,
            )
            return FedSgdStrategy(federation, settings, fedsgd_config, weights, share)
        argument |= {"rows": row_count, "rows_each": self._rows_per_patient}
        fedavg_config = self._adapter.adjust_fedavg_config(
            FedAvgConfig(steps.update_step, argument, row_count, compute_validation_loss, loss_unit=loss_unit)
        )
        return FedAvgStrategy(federation, settings, fedavg_config, weights, share)

    def evaluate_model(self, weights: Vector, share: float, is_test: bool = True) -> Scores | None:
        federation = self._federation
        if is_test and not self._params.test_share:
            return None
        held_out_rows = self._rows_per_patient * (self._params.test_share if self.model.has_patient_factors else 1)
        argument = {
            "blueprint": self._model_config,
            "weights": weights,
            "is_test": is_test,
            "clip": None if federation.exact else max(held_out_rows, 1),
            "edges": self._choose_bin_edges(weights, share) if is_test else np.empty((0, 0)),
        }
        release = federation.sum(steps.scores_step, argument, share=share)
        codec = steps.build_score_codec(federation.variables, steps.scores_step.parse_argument(argument))
        return codec.decode(release.values, release.variance, federation.min_cohort)

    def _choose_bin_edges(self, weights: Vector, share: float) -> Floats:
        """Return histogram edges in log odds, at quantiles of simulated model outputs.

        There are as many bins as the noise allows.
        """
        model, task = self.model, self.model.task
        if not (
            has_roc_curves(task) and isinstance(model, DenseNetwork | TorchModel) and isinstance(task, Classification)
        ):
            return np.empty((0, 0))
        if self._federation.exact:
            return np.empty((task.output_count, 0))
        sigma = math.sqrt(self._federation.variance_of(Rows(1), share) * task.output_count)
        bin_count = int(np.clip((self._statistics["patients"] * self._params.test_share / sigma) ** 0.4, 4, 64))
        rng, proportions = np.random.default_rng(0), self._statistics["columns"][self._params.target]["mean"]
        outputs = (
            model.simulate_outputs(weights, rng)
            if isinstance(model, DenseNetwork)
            else model.sample_prior_outputs(proportions, rng)
        )
        odds = compute_log_odds(task, outputs)
        return np.ascontiguousarray(np.quantile(odds, np.arange(1, bin_count) / bin_count, axis=0).T)


def train_model(federation: Federation, params: TrainParams) -> TrainingResult:
    """Train or, with `rounds: 0`, only evaluate a model. Attach the file of a trained model, and return the result."""
    checkpoint = federation.resume()
    adapter: ModelAdapter = (
        TorchAdapter(federation, params) if params.is_custom_model else BuiltInAdapter(federation, params)
    )
    if earlier_card := adapter.earlier_card:
        params = resolve_warm_start_params(federation, params, earlier_card, emit_warnings=not checkpoint)
    plan = checkpoint["plan"] if checkpoint else _build_plan(federation, params, adapter)
    statistics, model_config = plan["census"], plan["blueprint"]
    run = _TrainingRun(federation, params, adapter, statistics, model_config)
    initial_scores = plan["before"] and Scores(**plan["before"])
    if settings := plan["settings"] and TrainingSettings(**plan["settings"]):
        trained = run_rounds(
            federation,
            settings,
            run.initialize_weights,
            lambda weights: run.build_strategy(settings, weights, plan["share"]),
            plan,
            checkpoint,
            run.losses_differ,
        )
        test = run.evaluate_model(trained.weights, _TEST_BUDGET_SHARE)
    else:
        trained, test = TrainedModel(run.initialize_weights(), [], 0), initial_scores
    _warn_if_test_unreliable(federation, params, test)

    summaries = build_column_summaries(params, statistics)
    if settings:
        card = ModelCard(
            params=params.model_copy(update={"start_from": None, "source": None}),
            variables={name: federation.variables[name] for name in (*params.features, params.target)},
            inputs=InputEncoder(params.features, federation.variables).names,
            summaries=summaries,
            test=test,
            code=code.digest if (code := get_model_code(params)) else None,
        )
        federation.attach(
            model_file.MODEL_FILE_NAME, adapter.serialize_model(card, run.model, model_config, trained.weights)
        )
    result = TrainingResult(
        patients=round(statistics["patients"]),
        rows=round(statistics["rows"]),
        parameters=run.model.size,
        settings=settings,
        kept_round=trained.round,
        history=trained.history,
        test=test,
        drift=earlier_card and measure_drift(federation, earlier_card, summaries, initial_scores),
    )
    federation.show(*build_outputs(params, federation.variables, result, federation.exact, run.losses_differ))
    return result


def _build_plan(federation: Federation, params: TrainParams, adapter: ModelAdapter) -> dict[str, Any]:
    """Run the queries that precede the first round, and return the checkpointed plan with the resolved settings."""
    statistics = compute_feature_statistics(
        federation, params, _EVALUATION_ONLY_STATISTICS_SHARE if params.rounds == 0 else _STATISTICS_SHARE
    )
    model_config = adapter.build_model_config(params, statistics)
    run = _TrainingRun(federation, params, adapter, statistics, model_config)
    share, initial_scores, settings = 1 - statistics["spent"], None, None
    if adapter.earlier_card or params.rounds == 0:
        initial_scores = run.evaluate_model(
            run.initialize_weights(), share if params.rounds == 0 else _TEST_BUDGET_SHARE
        )
    if params.rounds != 0:
        share -= _TEST_BUDGET_SHARE * bool(params.test_share) * (2 if adapter.earlier_card else 1)
        if not federation.exact and params.resolve_algorithm(exact=False) != "fedsgd":
            federation.local(steps.site_weight_step, share=_SITE_WEIGHTS_SHARE, summed=True)
            share -= _SITE_WEIGHTS_SHARE + _HISTORY_SHARE
        settings = asdict(
            adapter.adjust_settings(
                params, resolve_settings(federation, params, statistics, model_config, run.model, share)
            )
        )
    scores = initial_scores and initial_scores.model_dump()
    return {"census": statistics, "blueprint": model_config, "before": scores, "settings": settings, "share": share}


def _warn_if_test_unreliable(federation: Federation, params: TrainParams, test: Scores | None) -> None:
    if test is None and params.test_share:
        federation.warn(f"There is no test, since fewer than {federation.min_cohort} patient(s) were held out.")
    if test and (test.noise.get("auc", 0) > 0.05 or test.noise.get("loss", 0) > 0.25 * test.loss):
        federation.warn("The test says little, since so few patients are held out for this epsilon; see its `noise`.")


method = Method(
    summary="Trains a linear, logistic or softmax regression, an MLP, a matrix factorisation or your PyTorch model.",
    leaves=(
        "masked shares of sums: the columns' means and spreads, a gradient or a change of the model in each round, "
        "and losses and histograms of predictions. If exact, many rounds can tell the hub about single patients"
    ),
    params=TrainParams,
    run=train_model,
    steps=(
        feature_statistics_steps.exact_step,
        feature_statistics_steps.private_step,
        steps.gradient_step,
        steps.scores_step,
        steps.update_step,
        steps.site_weight_step,
    ),
    columns=get_required_columns,
    max_rounds=lambda params: 2 * get_max_training_rounds(params) + 5,
    samples=True,
    needs_keys=True,
    files=("start_from",),
    code=get_model_code,
    pack=pack_model,
    has_predictable_precision=False,
)
