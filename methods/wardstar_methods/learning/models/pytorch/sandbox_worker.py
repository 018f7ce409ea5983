"""The sandbox entry module, which serves the calls of `TorchModel`."""

import os
import secrets
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from wardstar.method import Variables
from wardstar.sandbox.channel import Channel
from wardstar.serialization import wire
from wardstar.spec.analysis import Variable
from wardstar_methods.learning.data.examples import Examples
from wardstar_methods.learning.models.pytorch.clipping import GradientClipper
from wardstar_methods.learning.models.pytorch.inspection import build_dummy_data, inspect_model
from wardstar_methods.learning.models.pytorch.master_weights import MasterWeights
from wardstar_methods.learning.models.pytorch.user_module import Batch, UserModule, format_model_error
from wardstar_methods.learning.params import TrainParams
from wardstar_methods.learning.strategies.local_training import (
    LocalTrainingConfig,
    Vector,
    iter_shuffled_batches,
    run_sgd,
)

CallContext = dict[str, Any]

CPU = torch.device("cpu")
_ROWS_PER_CHUNK = 1024
_MAX_CACHED_BATCHES = 2
"""One for the training rows, and one for the held-out rows."""
_MERSENNE_TWISTER_BYTES = slice(24, 24 + 624 * 8)
"""The bytes of `torch.get_rng_state()` that hold the Mersenne Twister's state words."""


class TorchWorker:
    """Runs a custom model's computations on one device. `dispatch` calls the public methods by name."""

    def __init__(self, params: TrainParams, variables: Variables, device: torch.device = CPU) -> None:
        self._params, self._variables = params, variables
        self._batch_cache: dict[bytes, Batch] = {}
        self._has_logged = False
        self._initialize_model(device)

    def dispatch(self, operation: str, message: dict[str, Any]) -> Any:
        """Call the method `operation` with the keyword arguments in `message`.

        After any error on the GPU, retry on the CPU and stay there: the code was validated on the CPU, and one bad
        index leaves CUDA unusable for the rest of the process.
        """
        if self._device != CPU:
            try:
                return getattr(self, operation)(**message)
            except Exception:
                print(f"{traceback.format_exc()}The call failed on the GPU; falling back to the CPU.", file=sys.stderr)
            self._initialize_model(CPU)
        return getattr(self, operation)(**message)

    def compute_outputs(self, context: CallContext) -> Vector:
        """Return each row's log odds, logits or standardised value.

        If the outputs do not predict the target, return its loss.
        """
        rows, levels = self._load_context(context, is_training=False), self._user_module.levels
        width = len(levels) if levels and len(levels) > 2 and self.signature.reading else 1

        @torch.no_grad()
        def compute_part(rows: Examples) -> Vector:
            parts = [
                self._compute_task_outputs(batch, context["scaling"])
                for batch in self._iter_chunks(self._get_batch(rows, context))
            ]
            return torch.cat(parts).cpu().numpy()

        results = self._run_isolating_failures(
            compute_part, rows, context, lambda rows: np.full((len(rows), width), np.nan)
        )
        return np.concatenate([np.empty((0, width)), *results])

    def compute_gradient(self, context: CallContext) -> tuple[Vector, float]:
        """Return the gradient and the loss, both summed over the rows in `context`."""
        rows, total_loss = self._load_context(context), 0.0
        self._master_weights.begin_step()
        for batch in self._iter_chunks(self._get_batch(rows, context)) if len(rows) else ():
            self._master_weights.accumulate_gradient(loss := self._compute_loss(batch) * len(batch))
            total_loss += loss.item()
        return self._master_weights.gradient.cpu().numpy(), total_loss

    def sum_clipped_gradients(self, context: CallContext, clip: float) -> Vector:
        """Return the sum of the per-patient gradients, each clipped to the norm `clip`."""
        rows, total = self._load_context(context), np.zeros(self.signature.parameters)
        clipper = self._clipper

        def compute_part(rows: Examples) -> Any:
            return (
                clipper.sum_clipped_gradients(self._get_batch(rows, context), rows.patient_starts, clip).cpu().numpy()
            )

        for part in self._run_isolating_failures(compute_part, rows, context, lambda rows: 0.0):
            total += part
        return total

    def fit(self, context: CallContext, config: dict[str, Any], correction: Vector | None) -> tuple[Vector, int, float]:
        """Run exact local training, and return the new weights, the step count and the mean loss."""
        rows = self._load_context(context)
        training_config = LocalTrainingConfig(**config)
        master_weights = self._master_weights
        full_batch = self._get_batch(rows, context)
        # BatchNorm needs two rows in every batch.
        batch_count = min(
            training_config.get_batch_count(len(rows)), len(rows) // 2 if self.signature.buffers else len(rows)
        )

        def iter_gradients() -> Iterator[tuple[Any, float]]:
            batch_indices = iter_shuffled_batches(np.arange(len(rows)), batch_count, training_config)
            # Gather many small batches at once, because the overhead of a torch call exceeds their arithmetic.
            while index_group := list(islice(batch_indices, max(_ROWS_PER_CHUNK * batch_count // len(rows), 1))):
                gathered = full_batch[torch.from_numpy(np.concatenate(index_group))].to(self._device)
                for row_indices, batch in zip(index_group, gathered.split(list(map(len, index_group))), strict=True):
                    master_weights.begin_step()
                    master_weights.accumulate_gradient(loss := self._compute_loss(batch))
                    weight = len(row_indices) * batch_count / len(rows)
                    yield master_weights.gradient.mul_(weight), loss.item() * weight

        optimizer = self._user_module.optimizer_factory and self._user_module.optimizer_factory(
            list(master_weights.master_tensors), training_config.learning_rate
        )
        # `run_sgd` uses only arithmetic operators, so it also works on tensors, on their own device.
        device_correction = None if correction is None else cast(Vector, torch.from_numpy(correction).to(self._device))
        step = optimizer and (lambda gradient: optimizer.step())
        stats = run_sgd(
            cast(Vector, master_weights.weights), training_config, device_correction, iter_gradients(), step
        )
        return master_weights.read_weights(), stats.step_count, stats.loss

    def reset_optimizer(self, learning_rate: float) -> None:
        """Create a new instance of the user's optimiser for `step_optimizer`.

        It stays on the CPU, so that a patient whose data causes a GPU failure cannot reset its state.
        """
        assert self._user_module.optimizer_factory
        self._optimizer_vectors = torch.empty(2, self.signature.parameters)
        self._optimizer = self._user_module.optimizer_factory(
            self._master_weights.build_parameter_views(*self._optimizer_vectors), learning_rate
        )

    def step_optimizer(self, weights: Vector, gradient: Vector) -> Vector:
        """Apply one optimiser step with `gradient`, and return the new weights."""
        vectors = self._optimizer_vectors.numpy()
        vectors[0], vectors[1] = weights, gradient
        self._optimizer.step()
        return cast(Vector, vectors[0])

    def _initialize_model(self, device: torch.device) -> None:
        self._device, self._user_module = device, UserModule(self._params, self._variables)
        self._model = self._user_module.model
        self._dummy_data = build_dummy_data(self._user_module, self._variables, self._params.target)
        self.signature = inspect_model(self._user_module, *self._dummy_data)
        for name in ("_master_weights", "_clipper"):
            vars(self).pop(name, None)

    @cached_property
    def _master_weights(self) -> MasterWeights:
        return MasterWeights(self._model.to(self._device), self.signature, self._device)

    @cached_property
    def _clipper(self) -> GradientClipper:
        return GradientClipper(
            self._user_module, self._master_weights, self._user_module.build_batch(*self._dummy_data)
        )

    def _load_context(self, context: CallContext, is_training: bool = True) -> Examples:
        self._master_weights.load_weights(context["weights"], context["fixed"])
        self._model.train(is_training)
        if context["is_private"]:
            _set_secret_seed(self._device)
        elif is_training:  # Dropout masks differ between rounds, but are reproducible after a restart.
            _set_seed(zlib.crc32(context["weights"][-4096:].tobytes()), self._device)
        return Examples(*context["rows"])

    def _get_batch(self, rows: Examples, context: CallContext) -> Batch:
        key = wire.compute_digest(wire.encode([rows.numeric_values, rows.indicators, rows.target, context["scaling"]]))
        batch = (
            self._batch_cache.pop(key)
            if key in self._batch_cache
            else self._user_module.build_batch(rows, context["scaling"])
        )
        self._batch_cache = dict([*self._batch_cache.items(), (key, batch)][-_MAX_CACHED_BATCHES:])
        return batch

    def _iter_chunks(self, batch: Batch) -> Iterator[Batch]:
        for start in range(0, len(batch), _ROWS_PER_CHUNK):
            yield batch[torch.arange(start, min(start + _ROWS_PER_CHUNK, len(batch)))].to(self._device)

    def _compute_loss(self, batch: Batch) -> Tensor:
        return self._user_module.compute_loss(self._model(*batch.inputs), batch.targets)

    def _compute_task_outputs(self, batch: Batch, scaling: dict[str, Any]) -> Tensor:
        output_kind = self.signature.reading
        if output_kind is None:
            return torch.stack([self._compute_loss(batch[index : index + 1]) for index in range(len(batch))])[:, None]
        outputs: Tensor = self._model(*batch.inputs).double().reshape(len(batch), -1)
        if output_kind == "plain":
            return (outputs - float(scaling["target_centre"])) / float(scaling["target_sd"])
        if output_kind == "probabilities":
            outputs = outputs.logit(1e-12) if outputs.shape[1] == 1 else outputs.clamp(min=1e-12).log()
        return outputs.diff() if outputs.shape[1] == 2 else outputs

    def _run_isolating_failures[T](
        self, compute: Callable[[Examples], T], rows: Examples, context: CallContext, fallback: Callable[[Examples], T]
    ) -> Iterator[T]:
        """Yield the results of `compute` over `rows`.

        In a private analysis no patient may cause an error, so on failure this bisects the rows and yields `fallback`
        for each failing patient.
        """
        if not len(rows):
            return
        try:
            yield compute(rows)
            return
        except Exception:
            if not context["is_private"] or self._device != CPU:
                raise
            if not self._has_logged:
                self._has_logged = True
                traceback.print_exc()
        if len(starts := rows.patient_starts) == 1:
            yield fallback(rows)
            return
        middle = starts[len(starts) // 2]
        for half in (rows[:middle], rows[middle:]):
            yield from self._run_isolating_failures(compute, half, context, fallback)


def _set_seed(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _set_secret_seed(device: torch.device) -> None:
    """Seed torch from a cryptographic source.

    Dropout masks are drawn in row order. If the hub knew them, removing one patient would change the gradients of all
    later ones.
    """
    _set_seed(secrets.randbits(64), device)
    # The CPU generator uses only 32 bits of a seed, which can be brute-forced, so overwrite its whole state.
    state = torch.get_rng_state()
    state.numpy()[_MERSENNE_TWISTER_BYTES] = np.frombuffer(
        secrets.token_bytes(_MERSENNE_TWISTER_BYTES.stop - _MERSENNE_TWISTER_BYTES.start), np.uint8
    )
    torch.set_rng_state(state)


class WorkerServer:
    """Decodes the node's messages, and dispatches them to a TorchWorker."""

    def __init__(self, device: torch.device = CPU) -> None:
        self._device = device

    def call(self, message: wire.Buffer) -> bytes:
        """Handle one encoded message, and return the encoded pair of an error message and a result."""
        operation, arguments = wire.decode(bytearray(message))
        try:
            return wire.dumps(
                [
                    None,
                    self._load_model(**arguments)
                    if operation == "load"
                    else self._worker.dispatch(operation, arguments),
                ]
            )
        except (Exception, SystemExit) as error:
            traceback.print_exception(error)
            return wire.dumps([format_model_error(error), None])

    def _load_model(self, params: dict[str, Any], variables: dict[str, Any]) -> dict[str, Any]:
        parsed_variables = {name: Variable(**declaration) for name, declaration in variables.items()}
        self._worker = TorchWorker(TrainParams(**params), parsed_variables, self._device)
        return self._worker.signature.model_dump()


def main(channel: Channel) -> None:
    """Serve calls on `channel` until the process ends, using CUDA if it is available."""
    if "OMP_NUM_THREADS" not in os.environ:
        # Threads that busy-wait between small operations would starve the node process of CPU time.
        torch.set_num_threads(max(torch.get_num_threads() // 2, 1))
    # TF32 keeps only 10 mantissa bits, so results would differ from the CPU's.
    torch.backends.cudnn.allow_tf32 = False
    server = WorkerServer(torch.device("cuda") if torch.cuda.is_available() else CPU)
    while True:
        channel.send(server.call(channel.receive()))
