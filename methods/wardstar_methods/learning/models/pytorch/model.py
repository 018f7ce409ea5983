"""A proxy that gives a custom PyTorch model the built-in models' interface, by calling a sandbox worker."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from msgspec.structs import asdict

from wardstar.data.cohorts.cohort import Cohort
from wardstar.errors import RefusalCode, ScriptError, SiteRefusedError
from wardstar.method import UserCode
from wardstar.privacy.declared import Declared
from wardstar.serialization import wire
from wardstar.typing import Floats
from wardstar_methods.learning.data.examples import Examples
from wardstar_methods.learning.data.splits import DataSplit
from wardstar_methods.learning.models.config import (
    VALIDATION_FIELD_COUNT,
    VALIDATION_SCALE,
    ModelConfig,
    encode_validation_loss,
)
from wardstar_methods.learning.models.pytorch.signature import ModelSignature, Scaling
from wardstar_methods.learning.models.tasks import CustomLoss, Task
from wardstar_methods.learning.params import TrainParams
from wardstar_methods.learning.strategies.local_training import LocalTrainingConfig, LocalTrainingStats, Vector
lazy from wardstar.sandbox.handle import Sandbox

WORKER_MODULE = "wardstar_methods.learning.models.pytorch.sandbox_worker"


@dataclass(frozen=True)
class WorkerClient:
    """A connection to a sandbox worker, and the signature of the model that the worker built."""

    signature: ModelSignature
    call: Callable[[str, dict[str, Any]], Any]


def get_model_code(params: TrainParams) -> UserCode | None:
    """Return the user's code to approve and run in the sandbox, or None if `params` has no source."""
    return UserCode(params.source, WORKER_MODULE, _initialize_worker) if params.source else None


def _initialize_worker(sandbox: Sandbox, cohort: Cohort) -> WorkerClient:
    """Load the model in `sandbox`, sending only the public params and variables.

    Rows are sent with each later call, so the worker sees no patient outside the current sample.
    """

    def call_worker(operation: str, message: dict[str, Any]) -> Any:
        error, response = wire.decode(sandbox.call(wire.dumps([operation, message])))
        if error:
            raise ScriptError(str(error))
        return response

    variables = {name: variable.model_dump(mode="json") for name, variable in cohort.variables.items()}
    signature = call_worker("load", {"params": cohort.params.model_dump(mode="json"), "variables": variables})
    return WorkerClient(ModelSignature(**signature), call_worker)


class TorchModel:
    """A custom PyTorch model, whose computations run in a sandbox worker."""

    has_patient_factors = False

    def __init__(self, task: Task, model_config: ModelConfig) -> None:
        self.signature = ModelSignature(**model_config["own"]["outline"])
        self.task = task if self.signature.reading else CustomLoss()
        self.size = self.signature.parameters + self.signature.buffers
        self._config = model_config

    def attach_worker(self, worker: WorkerClient, is_private: bool) -> None:
        """Use `worker` for all computations.

        Raise ScriptError if `is_private` and the model cannot be trained privately, and SiteRefusedError if the
        worker's signature differs from the hub's.
        """
        if is_private and worker.signature.objection:
            raise ScriptError(worker.signature.objection)
        if worker.signature != self.signature:
            raise SiteRefusedError(
                RefusalCode.BAD_REQUEST, "the hub's model is not the one that the approved code builds here"
            )
        self._worker, self._is_private = worker, is_private

    def compute_outputs(self, weights: Vector, examples: Examples, known_examples: Examples) -> Floats:
        """Return the outputs for `examples`, in the form that `task` expects. `known_examples` is not used."""
        outputs = self._call_worker("compute_outputs", weights, examples)
        return self._validate_array(outputs, len(examples), self.task.output_count).astype(np.float64)

    def sample_prior_outputs(self, proportions: Floats, rng: np.random.Generator) -> Floats:
        """Return random logits with a wide range of variances around the levels' `proportions`.

        They replace the model's outputs, since the hub cannot run the model.

        A quarter are centred on even odds instead, where a class-weighted loss puts its predictions.
        """
        logits, sample_count = np.log(np.maximum(proportions, 1e-4)), 4096
        centre = np.diff(logits[:2]) if self.task.output_count == 1 else logits[: self.task.output_count]
        standard_deviations = 2 ** rng.uniform(-2, 2, (sample_count, 1))
        return rng.normal(centre * (rng.random((sample_count, 1)) < 0.75), standard_deviations)

    def compute_gradient(self, weights: Vector, batch: Examples) -> tuple[Vector, float]:
        """Return the gradient and the loss, both summed over the rows of `batch`."""
        total, loss = self._call_worker("compute_gradient", weights, batch)
        return self._validate_array(total, self.size).astype(np.float64), float(loss)

    def compute_penalty_gradient(self, weights: Vector) -> Vector:
        """Return a zero that broadcasts against `weights`: a custom model has no built-in penalty."""
        return np.zeros(1, weights.dtype)

    def build_layout(self, clip: float) -> Declared:
        """Return the layout of `compute_contributions`, whose sensitivity `clip` is declared and not enforced."""
        return Declared(self.size + VALIDATION_FIELD_COUNT, clip)

    def compute_contributions(self, weights: Vector, examples: Examples, clip: float) -> Floats:
        """Return the sum of training patients' clipped gradients, then the held-out patients' validation entries."""
        is_training = examples.split == DataSplit.TRAIN
        total = self._validate_array(
            self._call_worker("sum_clipped_gradients", weights, examples.select_rows(is_training), clip=clip), self.size
        )
        validation_entries, held_out = np.zeros(VALIDATION_FIELD_COUNT), examples.select_rows(~is_training)
        if len(held_out):
            with np.errstate(all="ignore"):
                losses, _ = self.task.compute_loss_and_gradient(
                    self.compute_outputs(weights, held_out, held_out), held_out.target
                )
            validation_entries = (
                clip
                * VALIDATION_SCALE
                * encode_validation_loss(held_out.patient, np.maximum(losses, 0), self.task).sum(axis=0)
            )
        return np.append(total, validation_entries)

    def fit(
        self, weights: Vector, rows: Examples, config: LocalTrainingConfig, correction: Vector | None
    ) -> LocalTrainingStats:
        """Run exact local training in the worker, and write the result to `weights`."""
        trained, step_count, loss = self._call_worker(
            "fit", weights, rows, config=asdict(config), correction=correction
        )
        weights[:] = self._validate_array(trained, self.size)
        return LocalTrainingStats(int(step_count), float(loss))

    def build_optimizer_step(self, weights: Vector, config: LocalTrainingConfig) -> Callable[[Vector], None] | None:
        """Reset the user's optimiser, and return a function that applies one noisy gradient to `weights`.

        Return None if the model defines no optimiser.
        """
        if not self.signature.has_optimizer:
            return None
        self._worker.call("reset_optimizer", {"learning_rate": config.learning_rate})

        def apply_gradient(gradient: Vector) -> None:
            weights[:] = self._validate_array(
                self._worker.call("step_optimizer", {"weights": weights, "gradient": gradient}), self.size
            )

        return apply_gradient

    def _call_worker(self, operation: str, weights: Vector, rows: Examples, **arguments: Any) -> Any:
        model_config: Any = self._config
        context = {
            "weights": weights,
            "fixed": model_config["own"]["fixed"],
            "scaling": {name: model_config[name] for name in Scaling.model_fields},
            "rows": [getattr(rows, field.name) for field in fields(rows)],
            "is_private": self._is_private,
        }
        return self._worker.call(operation, {"context": context, **arguments})

    @staticmethod
    def _validate_array(response: Any, *shape: int) -> Vector:
        if not (isinstance(response, np.ndarray) and response.dtype.kind == "f" and response.shape == shape):
            raise ScriptError("the model's sandbox returned an array of the wrong type or shape")
        return response


@dataclass(frozen=True)
class TorchLearner:
    """A Learner for exact local training, which runs entirely in the sandbox worker."""

    model: TorchModel
    rows: Examples

    @property
    def example_count(self) -> float:
        """The number of rows, or 0 if the model has trainable buffers and the site has a single row."""
        # BatchNorm cannot train on one row.
        return 0 if self.model.signature.buffers and len(self.rows) < 2 else len(self.rows)

    def fit(self, weights: Vector, config: LocalTrainingConfig, correction: Vector | None) -> LocalTrainingStats:
        """Train `weights` in place in the sandbox worker."""
        return self.model.fit(weights, self.rows, config, correction)
