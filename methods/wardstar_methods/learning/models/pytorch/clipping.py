"""Per-patient gradient clipping for custom PyTorch models."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wardstar_methods.learning.data.examples import Indices
from wardstar_methods.learning.models.pytorch.master_weights import MasterWeights
from wardstar_methods.learning.models.pytorch.user_module import Batch, UserModule

_MAX_CHUNK_ELEMENTS = 1 << 23
_MAX_CHUNK_ROWS = 1024


class GradientClipper:
    """Sums per-patient gradients, each computed over all of the patient's rows and clipped as one vector."""

    def __init__(self, user_module: UserModule, master_weights: MasterWeights, dummy_batch: Batch) -> None:
        self._user_module, self._master_weights = user_module, master_weights
        self._device = master_weights.weights.device
        self._patients_per_chunk = _MAX_CHUNK_ELEMENTS // len(master_weights.gradient)
        total = torch.zeros(len(master_weights.gradient), dtype=torch.float64, device=self._device)
        # An error on dummy data fails the analysis. On real rows it would be attributed to a patient and suppressed.
        self._add_single_patient(total, dummy_batch[:1].to(self._device), 1.0)
        try:
            if self._patients_per_chunk > 1:
                self._add_vectorized_patients(total, dummy_batch[torch.arange(2)[:, None]].to(self._device), 1.0)
        except Exception:  # vmap supports neither some layers, such as LSTM, nor data-dependent control flow.
            self._patients_per_chunk = 1

    def sum_clipped_gradients(self, batch: Batch, patient_starts: Indices, clip: float) -> Tensor:
        """Return the sum of the patients' gradients, each clipped to the norm `clip`.

        A non-finite gradient counts as zero.

        `patient_starts` holds the index of each patient's first row.
        """
        total = torch.zeros(len(self._master_weights.gradient), dtype=torch.float64, device=self._device)
        for rows in self._iter_chunks(patient_starts, np.diff(patient_starts, append=len(batch))):
            if len(rows) == 1:
                self._add_single_patient(total, batch[rows[0]].to(self._device), clip)
            else:
                self._add_vectorized_patients(total, batch[rows].to(self._device), clip)
        return total

    def _iter_chunks(self, patient_starts: Indices, row_counts: Indices) -> Iterator[Tensor]:
        """Yield patient-by-row index matrices. Patients are grouped by row count, so that no padding is needed."""
        for row_count in np.unique(row_counts):
            rows = torch.from_numpy(patient_starts[row_counts == row_count, None] + np.arange(row_count))
            yield from rows.split(max(min(self._patients_per_chunk, _MAX_CHUNK_ROWS // int(row_count)), 1))  # type: ignore[no-untyped-call]

    def _add_single_patient(self, total: Tensor, rows: Batch, clip: float) -> None:
        self._master_weights.begin_step()
        self._master_weights.accumulate_gradient(
            self._user_module.compute_loss(self._user_module.model(*rows.inputs), rows.targets) * len(rows)
        )
        norm = float(torch.linalg.vector_norm(self._master_weights.gradient, dtype=torch.float64))
        if math.isfinite(norm):
            total.add_(self._master_weights.gradient, alpha=clip / max(norm, clip))

    @torch.no_grad()
    def _add_vectorized_patients(self, total: Tensor, patients: Batch, clip: float) -> None:
        def compute_summed_loss(parameters: dict[str, Tensor], inputs: tuple[Tensor, ...], targets: Tensor) -> Any:
            outputs = torch.func.functional_call(self._user_module.model, parameters, inputs)
            return self._user_module.compute_loss(outputs, targets) * len(targets)

        parameters = {name: parameter.detach() for name, parameter in self._master_weights.parameters.items()}
        compute_patient_gradients = torch.func.vmap(
            torch.func.grad(compute_summed_loss), (None, 0, 0), randomness="different"
        )
        raw_gradients = compute_patient_gradients(parameters, patients.inputs, patients.targets)
        gradients = {name: gradient.reshape(len(patients), -1).float() for name, gradient in raw_gradients.items()}
        norms = torch.stack([gradient.square().sum(dim=1) for gradient in gradients.values()]).sum(dim=0).sqrt()
        is_finite = norms.isfinite()
        selection = slice(None) if is_finite.all() else is_finite
        for name, gradient in gradients.items():
            total[self._master_weights.slices[name]] += (clip / norms[selection].clamp(min=clip)) @ gradient[selection]
