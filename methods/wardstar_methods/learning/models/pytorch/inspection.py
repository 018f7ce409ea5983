"""Run a custom model on dummy rows, to derive its signature and report its errors before any patient data is used."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from wardstar.errors import ScriptError
from wardstar.method import Variables
from wardstar_methods.learning.data.examples import Examples
from wardstar_methods.learning.models.pytorch.signature import MAX_STATE_ELEMENTS, ModelSignature, OutputKind
from wardstar_methods.learning.models.pytorch.user_module import Batch, UserModule

_DUMMY_ROW_COUNT = 24
_PROBE_SLICES = (slice(2, 3), slice(3, 9))
_INSTANCE_NORM_TYPES = (torch.nn.InstanceNorm1d, torch.nn.InstanceNorm2d, torch.nn.InstanceNorm3d)
_BATCH_NORM_HINT = "use GroupNorm or LayerNorm in place of BatchNorm, or train with `privacy: exact`"


def build_dummy_data(user_module: UserModule, variables: Variables, target: str) -> tuple[Examples, dict[str, Any]]:
    """Return dummy rows and a scaling for them.

    The rows include both ends of every range and level list, including `<other>`.
    """
    inputs, rng = user_module.inputs, np.random.default_rng(0)

    def build_column(name: str, extra_level_count: int) -> Any:
        fractions = np.append([0, 1], rng.random(_DUMMY_ROW_COUNT - 2))
        if bounds := variables[name].range:
            return bounds[0] + fractions * (bounds[1] - bounds[0])
        return np.rint(fractions * (len(variables[name].levels or ()) - 1 + extra_level_count)).astype(np.intp)

    numeric_values = (
        np.array([build_column(name, 1) for name in inputs.numeric_columns]).reshape(-1, _DUMMY_ROW_COUNT).T
    )
    codes = [build_column(name, 1) + inputs.column_slices[name].start for name in inputs.levels]
    indicators = np.array(codes, np.intp).reshape(-1, _DUMMY_ROW_COUNT).T
    rows = Examples(
        np.arange(_DUMMY_ROW_COUNT),
        numeric_values,
        indicators,
        build_column(target, 0),
        np.zeros(_DUMMY_ROW_COUNT, np.int8),
    )

    scaling = {
        "centre": np.pad(numeric_values.mean(axis=0), (0, inputs.width - numeric_values.shape[1])),
        "scale": np.pad(1 / numeric_values.std(axis=0), (0, inputs.width - numeric_values.shape[1]), constant_values=1),
        "alias": np.arange(inputs.width),
        # Offset from the rows' mean, to detect a `prepare` that uses that mean instead of the pooled one.
        "target_centre": float(rows.target.mean() + rows.target.std() / 3),
        "target_sd": float(rows.target.std()),
    }
    return rows, scaling


def inspect_model(user_module: UserModule, rows: Examples, scaling: dict[str, Any]) -> ModelSignature:
    """Return the model's signature, leaving its state unchanged. Raise ScriptError if it cannot be trained."""
    model, batch = user_module.model, _build_validated_batch(user_module, rows, scaling)
    with torch.no_grad():
        outputs = model.eval()(*batch.inputs)  # This also materialises lazy layers.
    output_kind = _infer_output_kind(user_module, batch, outputs, rows, scaling)
    if not user_module.custom_loss and output_kind in (None, "probabilities"):
        expected = f"{len(user_module.levels)} logits (or one, of two levels)" if user_module.levels else "one number"
        raise ScriptError(
            f"the default loss needs {expected} for each row, with no final sigmoid or softmax, and the target "
            "column as the targets; change the model, or define `loss(outputs, targets)`"
        )
    privacy_violation = _find_model_privacy_violation(user_module, batch, outputs)
    if updated_buffers := _find_updated_buffers(user_module, batch):
        buffer_violation = (
            f"the buffer `{min(updated_buffers)}` learns from several patients with no noise; {_BATCH_NORM_HINT}"
        )
        privacy_violation = privacy_violation or buffer_violation
    loss_violation = _find_loss_privacy_violation(user_module, batch, outputs)

    state, names_by_tensor = model.state_dict(keep_vars=True), dict[int, list[str]]()
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor) or tensor.is_complex() or tensor.is_sparse:
            raise ScriptError(f"`{name}` in the model's state_dict is not a dense, real tensor; make it one")
        names_by_tensor.setdefault(id(tensor), []).append(name)
    groups = [group for group in names_by_tensor.values() if state[group[0]].numel()]
    if len({state[group[0]].data_ptr() for group in groups}) < len(groups):
        raise ScriptError("two tensors share their memory; tie weights by assigning one Parameter to both attributes")
    if (element_count := sum(state[group[0]].numel() for group in groups)) > MAX_STATE_ELEMENTS:
        raise ScriptError(
            f"a model holds at most {MAX_STATE_ELEMENTS:,} numbers, and this has {element_count:,}; use a smaller one"
        )
    trainable = [group for group in groups if state[group[0]].requires_grad]
    buffers = [group for group in groups if updated_buffers.intersection(group)]
    return ModelSignature(
        moving=trainable + buffers,
        fixed=[group[0] for group in groups if group not in trainable and group not in buffers],
        parameters=sum(state[group[0]].numel() for group in trainable),
        buffers=sum(state[group[0]].numel() for group in buffers),
        reading=output_kind,
        has_loss=bool(user_module.custom_loss),
        has_optimizer=bool(user_module.optimizer_factory),
        objection=privacy_violation or loss_violation,
    )


def _build_validated_batch(user_module: UserModule, rows: Examples, scaling: dict[str, Any]) -> Batch:
    with np.errstate(all="ignore"):
        batch = user_module.build_batch(rows, scaling)
    if not all(tensor.isfinite().all() for tensor in (*batch.inputs, batch.targets)):
        raise ScriptError(
            "`prepare` gives NaN or infinity for values within the declared ranges; look for a logarithm of 0 or a "
            "division by 0, or narrow the range"
        )
    for row_slice in _PROBE_SLICES:
        separate_batch, sliced_batch = user_module.build_batch(rows[row_slice], scaling), batch[row_slice]
        if not all(
            map(
                _is_close,
                (*separate_batch.inputs, separate_batch.targets),
                (*sliced_batch.inputs, sliced_batch.targets),
                strict=False,
            )
        ):
            raise ScriptError(
                "`prepare`'s output for a row depends on other rows or is random, so it would differ between sites "
                "and in `predict`; use `prepare(rows, mean, sd)` for `rows.mean()`, and `.cat.codes` for `factorize()`"
            )
    return batch


def _find_updated_buffers(user_module: UserModule, batch: Batch) -> set[str]:
    """Return the names of the buffers that one training step changes, and restore their values."""
    model = user_module.model
    original_buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    loss = user_module.compute_loss(model.train()(*batch.inputs), batch.targets)
    if not (isinstance(loss, Tensor) and loss.ndim == 0):
        raise ScriptError("`loss` must return one number as a tensor: the mean over the rows")
    if not loss.requires_grad:
        raise ScriptError("the loss depends on no parameter that can train; unfreeze one, and detach nothing")
    loss.backward()  # type: ignore[no-untyped-call]
    if user_module.optimizer_factory:
        dummy_parameter = torch.zeros(2, 2, requires_grad=True)
        dummy_parameter.grad = torch.ones(2, 2)
        user_module.optimizer_factory([dummy_parameter], 0.01).step()
    model.zero_grad()
    updated = {name for name, buffer in model.named_buffers() if not _is_close(buffer, original_buffers[name], 0)}
    for name in updated:
        model.get_buffer(name).detach().copy_(original_buffers[name])
    return updated


@torch.no_grad()
def _find_model_privacy_violation(user_module: UserModule, batch: Batch, outputs: Any) -> str | None:
    for name, layer in user_module.model.train().named_modules():
        # BatchNorm variants have no public base class. They share this attribute only with InstanceNorm.
        is_batch_norm = hasattr(layer, "track_running_stats") and not isinstance(layer, _INSTANCE_NORM_TYPES)
        if is_batch_norm and layer.training:
            return f"BatchNorm (`{name}`) mixes patients, which privacy does not allow; {_BATCH_NORM_HINT}"
    user_module.model.eval()
    for row_slice in _PROBE_SLICES:
        separate_batch = batch[torch.arange(len(batch))[row_slice]]
        if isinstance(outputs, Tensor) and not _is_close(
            user_module.model(*separate_batch.inputs).flatten(), outputs[row_slice].flatten()
        ):
            return "the model's output for a row depends on other rows or is random; isolate rows in `eval()` mode"
    return None


def _find_loss_privacy_violation(user_module: UserModule, batch: Batch, outputs: Any) -> str | None:
    """Return why the custom loss cannot be evaluated per patient, as private training requires, or None if it can.

    This compares gradients, because an untrained model's losses are all similar. Raise ScriptError if the loss is a sum
    instead of a mean.
    """
    if not (user_module.custom_loss and isinstance(outputs, Tensor) and outputs.shape[:1] == (len(batch),)):
        return None

    def compute_output_gradient(batch_size: int) -> Tensor:
        leaf = outputs.float().clone().requires_grad_()
        row_slices = [slice(start, start + batch_size) for start in range(0, len(batch), batch_size)]
        losses = [
            user_module.compute_loss(leaf[row_slice].clone(), batch.targets[row_slice].clone())
            for row_slice in row_slices
        ]
        return torch.autograd.grad(torch.stack(losses).mean(), leaf, materialize_grads=True)[0]

    def matches_full_batch(other: Tensor) -> bool:
        return bool((other - full_batch_gradient).norm() <= 1e-3 * full_batch_gradient.norm())

    full_batch_gradient = compute_output_gradient(len(batch))
    if not matches_full_batch(compute_output_gradient(len(batch))):
        return None  # The loss is stochastic, so its gradients cannot be compared.
    try:
        per_row_gradient = compute_output_gradient(1)
    except Exception:
        return "`loss` fails on a single row, as privacy would give it; write `squeeze(-1)` for `squeeze()`"
    if matches_full_batch(per_row_gradient):
        return None
    if matches_full_batch(per_row_gradient * len(batch)):
        raise ScriptError("`loss` gives the sum over the rows; return their mean")
    return (
        "`loss` is not the plain mean of each row's own loss, and privacy takes it patient by patient, where class "
        'weights cancel out and rows cannot be compared; for class weights, write `reduction="none"` and `.mean()`'
    )


@torch.no_grad()
def _infer_output_kind(
    user_module: UserModule, batch: Batch, outputs: Any, rows: Examples, scaling: dict[str, Any]
) -> OutputKind | None:
    if not isinstance(outputs, Tensor) or outputs.ndim > 2 or batch.targets.numel() != len(rows):
        return None

    def matches_targets(values: Any) -> bool:
        return _is_close(batch.targets.flatten().float(), torch.tensor(values).float())

    width = outputs.numel() / len(rows)
    if not user_module.levels:
        if width == 1 and matches_targets((rows.target - scaling["target_centre"]) / scaling["target_sd"]):
            return "standard"
        return "plain" if width == 1 and matches_targets(rows.target) else None
    if not (
        matches_targets(rows.target)
        and (width == len(user_module.levels) or (width, len(user_module.levels)) == (1, 2))
    ):
        return None
    # Unlike probabilities, logits leave the unit interval for some random weights.
    generator = torch.Generator().manual_seed(0)
    for _ in range(16):
        if outputs.min() < 0 or outputs.max() > 1:
            return "logits"
        random_parameters = {
            name: torch.randn(parameter.shape, generator=generator).to(parameter)
            for name, parameter in user_module.model.named_parameters()
        }
        outputs = torch.func.functional_call(user_module.model, random_parameters, batch.inputs)
    return "probabilities"


def _is_close(first: Tensor, second: Tensor, tolerance: float | None = None) -> bool:
    if tolerance is None:
        tolerance = max(1e-4, 8 * torch.finfo(first.dtype).eps) if first.is_floating_point() else 0
    return first.shape == second.shape and torch.allclose(first.double(), second.double(), tolerance, tolerance, True)
