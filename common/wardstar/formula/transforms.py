"""Expansion of a formula's factors into basis functions. This module defines every supported transform."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardstar.errors import InvalidInputError
from wardstar.formula.syntax import Factor, build_formula_error, format_constant
from wardstar.spec.analysis import Variable

Values = NDArray[Any]
MAX_CONSTANTS = 50


@dataclass(frozen=True)
class BasisFunction:
    """A function from one column to one number per row. A missing value may give NaN."""

    name: str
    column: str
    evaluate: Callable[[Values], Values]
    kind: str = "number"
    """"number", or "level" or "missing" for boolean indicators."""
    bounds: tuple[float, float] = (0.0, 1.0)


def expand_factor(factor: Factor, variable: Variable) -> list[BasisFunction]:
    """Return the basis functions of `factor`. A categorical factor has one per level, including the reference.

    Raise InvalidInputError if the transform is unknown, has invalid constants or is not finite over the range.
    """
    if factor.transform is None and variable.levels:
        levels = enumerate(variable.levels)
        return [
            BasisFunction(f"{factor}[{level}]", factor.column, partial(np.equal, code), "level")
            for code, level in levels
        ]
    if factor.transform is not None and factor.transform not in _TRANSFORMS:
        usages = ", ".join(usage for usage, _ in _TRANSFORMS.values())
        raise build_formula_error(
            f"there is no transform `{factor.transform[:40]}`; use {usages}. A category needs only its `levels`"
        )
    if variable.range is None:
        raise InvalidInputError.for_field(
            f"variables.{factor.column}", f"needs a range for `{factor}`; declare one, not levels"
        )
    if factor.transform is None:
        return [BasisFunction(factor.column, factor.column, np.asarray, bounds=variable.range)]
    usage, build = _TRANSFORMS[factor.transform]
    if len(factor.constants) <= MAX_CONSTANTS and all(map(math.isfinite, factor.constants)):
        with np.errstate(all="ignore"):
            basis = build(factor, *variable.range)
        if basis and not all(math.isfinite(bound) for part in basis for bound in part.bounds):
            raise build_formula_error(
                f"`{factor}` is not finite over the whole range of `{factor.column}`; narrow that range"
            )
        if basis:
            return basis
    raise build_formula_error(f"`{str(factor)[:80]}` has the wrong numbers; write it as {usage}")


def build_missing_indicator(column: str, variable: Variable) -> BasisFunction:
    """Return the indicator of missing values in `column`. An unknown level counts as missing."""
    level_count = len(variable.levels or ())
    is_missing: Callable[[Values], Values] = (
        (lambda codes: (codes < 0) | (codes >= level_count)) if level_count else np.isnan
    )
    return BasisFunction(f"{column}[missing]", column, is_missing, "missing")


def _build_bounded_basis(
    name: str, factor: Factor, function: Callable[[Values], Values], *extremes: float
) -> BasisFunction:
    extreme_values = function(np.array(extremes))
    return BasisFunction(
        name, factor.column, function, bounds=(float(extreme_values.min()), float(extreme_values.max()))
    )


def _expand_unary(function: Callable[[Values], Values], factor: Factor, low: float, high: float) -> list[BasisFunction]:
    return [] if factor.constants else [_build_bounded_basis(str(factor), factor, function, low, high)]


def _expand_power(factor: Factor, low: float, high: float) -> list[BasisFunction]:
    if len(factor.constants) != 1 or not factor.constants[0]:
        return []
    return [
        _build_bounded_basis(str(factor), factor, lambda x: x ** factor.constants[0], low, high, min(max(0, low), high))
    ]


def _expand_scale(factor: Factor, low: float, high: float) -> list[BasisFunction]:
    if len(factor.constants) != 2 or factor.constants[1] <= 0:
        return []
    centre, unit = factor.constants
    return [_build_bounded_basis(str(factor), factor, lambda x: (x - centre) / unit, low, high)]


def _expand_cut(factor: Factor, low: float, high: float) -> list[BasisFunction]:
    if not _is_strictly_increasing(factor.constants, 1):
        return []

    def build_interval(start: float, end: float) -> BasisFunction:
        label = f"{format_constant(start)} to <{format_constant(end)}".removeprefix("-inf to ").replace(" to <inf", "+")
        return BasisFunction(f"{factor.column}[{label}]", factor.column, lambda x: (x >= start) & (x < end), "level")

    return [build_interval(start, end) for start, end in pairwise([-math.inf, *factor.constants, math.inf])]


def _expand_spline(factor: Factor, low: float, high: float) -> list[BasisFunction]:
    """Expand a restricted cubic spline: the column itself, and a nonlinear term for each knot but the last two."""
    if not _is_strictly_increasing(factor.constants, 3):
        return []
    *knots, penultimate, last = factor.constants

    def evaluate_knot_term(knot: float, x: Values) -> Values:
        # Beyond the last knot the cubic terms cancel, so compute the linear tail explicitly.
        clipped = np.minimum(x, last)
        correction = np.maximum(clipped - penultimate, 0) ** 3 * (last - knot) / (last - penultimate)
        curve = np.maximum(clipped - knot, 0) ** 3 - correction
        result: Values = (curve + 3 * (last - knot) * (penultimate - knot) * (x - clipped)) / np.square(last - knots[0])
        return result

    names = [f"spline({factor.column})[{format_constant(knot)}]" for knot in knots]
    nonlinear_terms = [
        _build_bounded_basis(name, factor, partial(evaluate_knot_term, knot), low, high)
        for name, knot in zip(names, knots, strict=True)
    ]
    return [BasisFunction(factor.column, factor.column, np.asarray, bounds=(low, high)), *nonlinear_terms]


def _is_strictly_increasing(constants: tuple[float, ...], min_count: int) -> bool:
    return len(constants) >= min_count and all(first < second for first, second in pairwise(constants))


_TRANSFORMS: dict[str, tuple[str, Callable[[Factor, float, float], list[BasisFunction]]]] = {
    "log": ("log(x)", partial(_expand_unary, np.log)),
    "log1p": ("log1p(x)", partial(_expand_unary, np.log1p)),
    "sqrt": ("sqrt(x)", partial(_expand_unary, np.sqrt)),
    "pow": ("pow(x, exponent)", _expand_power),
    "scale": ("scale(x, centre, unit above 0)", _expand_scale),
    "cut": (f"cut(x, 1 to {MAX_CONSTANTS} rising breaks)", _expand_cut),
    "spline": (f"spline(x, 3 to {MAX_CONSTANTS} rising knots)", _expand_spline),
}
