"""The Laplace mechanism, applied to every number in a script's result."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from wardstar.errors import ScriptError
from wardstar.privacy.accounting import require_positive
from wardstar.privacy.noise import NoiseSource
from wardstar.typing import Floats


@dataclass(frozen=True)
class Laplace:
    """The Laplace mechanism with noise scale `sensitivity / epsilon`."""

    epsilon: float
    sensitivity: float
    """The largest L1 distance by which one patient can change the entire result."""

    def __post_init__(self) -> None:
        require_positive("epsilon", self.epsilon)
        require_positive("sensitivity", self.sensitivity)
        require_positive("sensitivity / epsilon", self.sensitivity / self.epsilon)

    def perturb_result(self, result: Any, noise: NoiseSource) -> Any:
        """Return a copy of the nested `result` with noise added to every number.

        Raise ScriptError if it contains NaN, infinity or a non-numeric value.
        """
        leaves: list[Floats] = []

        def collect_leaf(leaf: Floats) -> Floats:
            leaves.append(leaf.ravel())
            return leaf

        _map_numbers(result, collect_leaf)
        exact = np.concatenate([np.empty(0), *leaves])
        if not np.isfinite(exact).all():
            raise ScriptError("the result holds NaN or infinity, which noise cannot hide; nothing is released")
        noisy = noise.add_laplace_noise(exact, math.nextafter(self.sensitivity / self.epsilon, math.inf))
        pieces = iter(np.split(noisy, np.cumsum([len(leaf) for leaf in leaves], dtype=int)))
        return _map_numbers(result, lambda leaf: next(pieces).reshape(leaf.shape))


def _map_numbers(value: Any, transform: Callable[[Floats], Floats]) -> Any:
    match value:
        case dict():
            return {key: _map_numbers(item, transform) for key, item in value.items()}
        case list() | tuple():
            return type(value)(_map_numbers(item, transform) for item in value)
        case np.ndarray() if value.dtype.kind in "biuf":
            return transform(value.astype(np.float64))
        case int() | float() | np.integer() | np.floating() | np.bool_():
            overflows = isinstance(value, int) and abs(value) > sys.float_info.max
            return float(transform(np.array(math.inf if overflows else float(value))))
    pandas = sys.modules.get("pandas")
    is_labelled = pandas and isinstance(value, pandas.DataFrame | pandas.Series)
    if is_labelled and all(dtype.kind in "biuf" for dtype in (value.dtypes if value.ndim == 2 else [value.dtype])):
        labels = {"columns": value.columns} if value.ndim == 2 else {"name": value.name}
        return type(value)(transform(value.to_numpy(np.float64, na_value=np.nan)), value.index, **labels)
    qualifier = " of non-numbers" if hasattr(value, "ndim") else ""
    raise ScriptError(
        f"the result holds a {type(value).__name__}{qualifier}, which cannot be noised; nothing is released. "
        "With epsilon set, return only numbers, or lists, dicts and arrays of them"
    )
