"""Load the user's model file, and supply a default for each hook that it omits."""

import inspect
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
lazy import pandas as pd

from wardstar.errors import ScriptError
from wardstar.method import Variables
from wardstar_methods.learning.data.examples import OTHER_LEVEL, Examples, InputEncoder
from wardstar_methods.learning.params import TrainParams

_MODULE_NAME = "own_model"
_SOURCE_FILENAME = "<model>"
_MISNAMED_HOOKS = {
    "loss(outputs, targets)": ("criterion", "loss_fn", "loss_function", "train"),
    "optimizer(parameters, lr)": ("optimiser", "get_optimizer", "configure_optimizers"),
    "prepare(rows)": ("load_data",),
}
"""Names that other trainers use for each hook.

Unless rejected, they would be silently ignored in favour of the defaults.
"""
_ERROR_HINTS = {
    "No module named": "Only this one file is sent, and it may import only what the nodes have installed.",
    "index out of range in self": "An Embedding needs a row for each level of its feature, and one more for `<other>`.",
}


@dataclass(frozen=True)
class Batch:
    """The input tensors and the targets of a set of rows."""

    inputs: tuple[Tensor, ...]
    targets: Tensor

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: Tensor | slice) -> Batch:
        return Batch(tuple(tensor[rows] for tensor in self.inputs), self.targets[rows])

    def to(self, device: torch.device) -> Batch:
        """Return the batch on `device`."""
        return Batch(tuple(tensor.to(device) for tensor in self.inputs), self.targets.to(device))

    def split(self, sizes: list[int]) -> Iterator[Batch]:
        """Split the batch into parts of `sizes` rows.

        The parts are copies, since a model may modify its inputs in place.
        """
        parts = (cast(Any, torch.split_with_sizes_copy)(tensor, sizes) for tensor in (*self.inputs, self.targets))
        return (Batch(part[:-1], part[-1]) for part in zip(*parts, strict=True))


class UserModule:
    """The model and hooks that the user's source defines. The constructor executes that source."""

    def __init__(self, params: TrainParams, variables: Variables) -> None:
        self.inputs = InputEncoder(params.features, variables)
        self.levels = variables[params.target].levels
        self._target = params.target
        hooks = _execute_source(params.source or "")
        _validate_hook_names(hooks)
        torch.default_generator.manual_seed(params.seed)
        self.model: torch.nn.Module = _call_hook(hooks["model"], inputs=self.inputs.width)
        if not isinstance(self.model, torch.nn.Module):
            raise ScriptError(f"`model()` returned a {type(self.model).__name__}; return a torch.nn.Module")
        self.optimizer_factory: Callable[[list[Tensor], float], Any] | None = hooks.get("optimizer")
        self.custom_loss: Callable[[Any, Tensor], Tensor] | None = hooks.get("loss")
        self._prepare_hook = hooks.get("prepare")
        self._dtype = next(
            (parameter.dtype for parameter in self.model.parameters() if parameter.is_floating_point()), torch.float32
        )

    def build_batch(self, rows: Examples, scaling: Mapping[str, Any]) -> Batch:
        """Convert `rows` to tensors with the `prepare` hook, or with the default encoding under `scaling`.

        Raise ScriptError unless `prepare` returns numeric inputs and targets, with one example per row.
        """
        indicators = scaling["alias"][rows.indicators]
        if self._prepare_hook:
            prepared = self._call_prepare_hook(rows, indicators, scaling)
        else:
            standardized_target = (rows.target - scaling["target_centre"]) / scaling["target_sd"]
            design_matrix = self.inputs.build_design_matrix(
                rows.numeric_values, indicators, scaling["centre"], scaling["scale"]
            )
            prepared = design_matrix[:, :-1], rows.target if self.levels else standardized_target
        if not (isinstance(prepared, tuple | list) and len(prepared) == 2):
            raise ScriptError("`prepare` must return a pair: (inputs, targets)")
        inputs = prepared[0] if isinstance(prepared[0], tuple) else (prepared[0],)
        batch = Batch(
            tuple(_convert_to_tensor(values, self._dtype) for values in inputs),
            _convert_to_tensor(prepared[1], torch.float32),
        )
        if any(values.shape[:1] != (len(rows),) for values in (*batch.inputs, batch.targets)):
            raise ScriptError("`prepare` must give one example for each row, in order; leave rows out with `where`")
        return batch

    def compute_loss(self, outputs: Any, targets: Tensor) -> Tensor:
        """Return the mean loss over the rows: the `loss` hook's, or else the cross-entropy or mean squared error."""
        if isinstance(outputs, Tensor) and outputs.is_floating_point():
            outputs = outputs.float()
        if self.custom_loss:
            return self.custom_loss(outputs, targets)
        if outputs.numel() > targets.numel():
            return functional.cross_entropy(outputs.reshape(len(targets), -1), targets.reshape(-1).long())
        single_output_loss = functional.binary_cross_entropy_with_logits if self.levels else functional.mse_loss
        return single_output_loss(outputs, targets.reshape(outputs.shape).float())

    def _call_prepare_hook(self, rows: Examples, indicators: Any, scaling: Mapping[str, Any]) -> Any:
        inputs, numeric_count = self.inputs, len(self.inputs.numeric_columns)
        columns: dict[str, Any] = dict(zip(inputs.numeric_columns, rows.numeric_values.T, strict=True))
        for (name, levels), codes in zip(inputs.levels.items(), indicators.T, strict=True):
            columns[name] = pd.Categorical.from_codes(
                codes - inputs.column_slices[name].start, pd.Index([*levels, OTHER_LEVEL])
            )
        mean = pd.Series(scaling["centre"][:numeric_count], inputs.numeric_columns, float, copy=True)
        sd = pd.Series(1 / scaling["scale"][:numeric_count], inputs.numeric_columns, float)
        if self.levels:
            columns[self._target] = pd.Categorical.from_codes(rows.target.astype(int), pd.Index(self.levels))
        else:
            columns[self._target] = rows.target
            mean[self._target], sd[self._target] = scaling["target_centre"], scaling["target_sd"]
        assert self._prepare_hook is not None
        try:
            return _call_hook(self._prepare_hook, pd.DataFrame(columns), mean=mean, sd=sd)
        except (KeyError, AttributeError) as error:
            error.add_note(f"`rows` holds only the features and the target: {', '.join(columns)}.")
            raise


def format_model_error(error: BaseException) -> str:
    """Return a message for `error`, with the line in the model's file and any hints.

    A ScriptError's text is unchanged.
    """
    if isinstance(error, ScriptError):
        return str(error)
    line_numbers = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == _SOURCE_FILENAME
    ]
    location = f"line {line_numbers[-1]} of the model's file" if line_numbers else "running the model"
    hints = [
        *getattr(error, "__notes__", ()),
        *(hint for fragment, hint in _ERROR_HINTS.items() if fragment in str(error)),
    ]
    text = ". ".join([f"{location}: {type(error).__name__}: {error}", *hints])
    return text[:2000].encode(errors="replace").decode()


def _validate_hook_names(hooks: dict[str, Any]) -> None:
    if not callable(hooks.get("model")):
        raise ScriptError("the file defines no `model()`; add one that returns a torch.nn.Module")
    if isinstance(hooks["model"], torch.nn.Module):
        raise ScriptError("`model` is a Module already; write `def model():`, and return it from there")
    for hook, aliases in _MISNAMED_HOOKS.items():
        unused = [name for name in aliases if callable(hooks.get(name))]
        if unused and hook.partition("(")[0] not in hooks:
            raise ScriptError(f"`{unused[0]}` would not be called; define `{hook}`, or remove it to take the default")


def _execute_source(source: str) -> dict[str, Any]:
    """Execute `source`, the exact text that the steward approved, and return its global namespace."""
    sys.modules[_MODULE_NAME] = module = ModuleType(_MODULE_NAME)
    linecache.cache[_SOURCE_FILENAME] = len(source), None, source.splitlines(keepends=True), _SOURCE_FILENAME
    exec(compile(source, _SOURCE_FILENAME, "exec"), vars(module))
    return vars(module)


def _call_hook(hook: Callable[..., Any], *args: Any, **optional_kwargs: Any) -> Any:
    """Call `hook` with `args`, and with those of `optional_kwargs` that its signature names."""
    accepted = inspect.signature(hook).parameters
    return hook(*args, **{name: value for name, value in optional_kwargs.items() if name in accepted})


def _convert_to_tensor(values: Any, float_dtype: torch.dtype) -> Tensor:
    if not isinstance(values, Tensor) and (values := np.array(values, order="C")).dtype.kind not in "biuf":
        raise ScriptError(
            "`prepare` must give numbers: a category as `rows.NAME.cat.codes`, and several inputs as a tuple"
        )
    tensor = values.detach() if isinstance(values, Tensor) else torch.from_numpy(values)
    return (
        tensor.to(float_dtype)
        if tensor.is_floating_point()
        else tensor
        if tensor.dtype == torch.bool
        else tensor.long()
    )
