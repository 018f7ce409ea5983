"""The columns of a model's design matrix, which depend only on the formula and the declared variables."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from wardstar.errors import InvalidInputError
from wardstar.formula.syntax import Factor, Formula, Term, build_formula_error
from wardstar.formula.transforms import BasisFunction, Values, build_missing_indicator, expand_factor
from wardstar.spec.analysis import Variable

MAX_COLUMNS = 500
MAX_REGRESSOR_MAGNITUDE = 1e120
"""Keeps sums of squares finite."""

MissingStrategy = Literal["complete", "indicator"]
Columns = Mapping[str, Values]
"""Encoded as in a cohort: numbers or NaN, and level codes."""


@dataclass(frozen=True)
class Regressor:
    """One column of the design matrix: a product of basis functions. The intercept has none."""

    term: str
    parts: tuple[BasisFunction, ...] = ()

    @property
    def name(self) -> str:
        """The coefficient's name, such as `age:sex[male]` or `intercept`."""
        return ":".join(part.name for part in self.parts) or "intercept"

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and highest value that the declared ranges allow."""
        corners = [math.prod(corner) for corner in product(*(part.bounds for part in self.parts))]
        return min(corners), max(corners)

    @property
    def is_missing_indicator(self) -> bool:
        """Whether one of the parts is a missing-value indicator."""
        return any(part.kind == "missing" for part in self.parts)

    def evaluate_rows(self, columns: Columns) -> Values:
        """Return the value for each row of `columns`, with NaN for a missing number. The intercept gives a single 1."""
        values = [part.evaluate(columns[part.column]) for part in self.parts]
        return math.prod(values[1:], start=values[0]) if values else np.ones(1)


@dataclass(frozen=True)
class Design:
    """The regressors of a formula, and its treatment of missing values."""

    regressors: tuple[Regressor, ...]
    references: tuple[Regressor, ...]
    """The level combinations of each term that have no column because they include a reference level."""
    exclusion_indicators: tuple[BasisFunction, ...]
    """Missing-value indicators of the required covariates. A row for which one is true is unusable."""
    missing: MissingStrategy

    @classmethod
    def from_formula(
        cls, formula: Formula | str, variables: Mapping[str, Variable], missing: MissingStrategy = "complete"
    ) -> Self:
        """Build the design of `formula` over `variables`. Raise InvalidInputError if it is invalid or too large."""
        formula = Formula.parse(formula) if isinstance(formula, str) else formula
        for column in formula.covariates:
            if column not in variables:
                hint = f"write `{column}: {{range: [low, high]}}` or `{column}: {{levels: [a, b]}}` under `variables`"
                raise InvalidInputError.for_field(f"variables.{column}", f"needs its range or levels; {hint}")
        missing_indicators = {
            column: build_missing_indicator(column, variables[column]) for column in formula.covariates
        }
        indicator_columns = {
            column for column in missing_indicators if missing == "indicator" and variables[column].fill is None
        }
        coding = {
            factor: expand_factor(factor, variables[factor.column])
            + [missing_indicators[factor.column]] * (factor.column in indicator_columns)
            for term in formula.terms
            for factor in term
        }
        regressors = _deduplicate_regressors(_iter_regressors(formula, coding))
        names = {regressor.name for regressor in regressors}
        cells = (cell for term in formula.terms for cell in _cross_codings(term, [coding[factor] for factor in term]))
        references = tuple(cell for cell in cells if cell.name not in names)
        return cls(
            regressors,
            references,
            tuple(missing_indicators[column] for column in missing_indicators if column not in indicator_columns),
            missing,
        )

    @property
    def names(self) -> list[str]:
        """The coefficient names, in column order."""
        return [regressor.name for regressor in self.regressors]

    def get_usable_rows(self, columns: Columns, row_count: int) -> NDArray[np.bool_]:
        """Return a mask of the rows that have every required covariate."""
        is_incomplete = np.zeros(row_count, bool)
        for indicator in self.exclusion_indicators:
            is_incomplete |= indicator.evaluate(columns[indicator.column])
        return ~is_incomplete

    def evaluate_regressor(self, regressor: Regressor, columns: Columns) -> Values:
        """Return `regressor` for each row; only the values of usable rows are meaningful.

        With `missing="indicator"`, a missing number counts as 0.
        """
        values = regressor.evaluate_rows(columns)
        return np.nan_to_num(values) if self.missing == "indicator" else values


def _iter_regressors(formula: Formula, coding: Mapping[Factor, list[BasisFunction]]) -> Iterator[Regressor]:
    """Yield, for each term, only the contrasts that earlier terms do not span."""
    spanned: set[frozenset[Factor]] = set()
    for term in [()] * formula.intercept + list(formula.terms):
        categories = [factor for factor in term if coding[factor][0].kind == "level"]
        numeric_factors = frozenset(term) - set(categories)
        subsets = (subset for size in range(len(categories) + 1) for subset in combinations(categories, size))
        new_subsets = [subset for subset in subsets if numeric_factors.union(subset) not in spanned]
        spanned.update(numeric_factors.union(subset) for subset in new_subsets)
        for skip_counts in _merge_subsets(new_subsets):
            used_factors = [factor for factor in term if factor in numeric_factors or factor in skip_counts]
            yield from _cross_codings(term, [coding[factor][skip_counts.get(factor, 0) :] for factor in used_factors])


def _merge_subsets(subsets: Iterable[Term]) -> list[dict[Factor, int]]:
    """Return the number of levels (0 or 1) that each categorical factor skips, per group of columns.

    A margin and the contrasts within it merge into one column per level.
    """
    merged: list[dict[Factor, int]] = []
    for subset in subsets:
        skip_counts = dict.fromkeys(subset, 1)
        for factor in subset:
            if (margin := {other: skip for other, skip in skip_counts.items() if other != factor}) in merged:
                merged.remove(margin)
                skip_counts[factor] = 0
        merged.append(skip_counts)
    return merged


def _cross_codings(term: Term, codings: Sequence[list[BasisFunction]]) -> Iterator[Regressor]:
    _check_column_count(math.prod(map(len, codings)) // 2 ** len(codings))
    label = ":".join(map(str, term)) or "intercept"
    return (Regressor(label, combination) for combination in product(*codings))


def _deduplicate_regressors(regressors: Iterable[Regressor]) -> tuple[Regressor, ...]:
    """Drop duplicates: a column's transforms share its missing indicator, and a spline includes the column."""
    regressors_by_name: dict[str, Regressor] = {}
    for regressor in regressors:
        first = regressors_by_name.setdefault(regressor.name, regressor)
        if [(part.kind, part.bounds) for part in first.parts] != [(part.kind, part.bounds) for part in regressor.parts]:
            raise build_formula_error(
                f"two coefficients would be named `{regressor.name}`; rename the column or level, or drop one"
            )
        if not max(map(abs, regressor.bounds)) < MAX_REGRESSOR_MAGNITUDE:
            raise build_formula_error(
                f"`{regressor.name}` could be above {MAX_REGRESSOR_MAGNITUDE:g}; narrow the ranges"
            )
        _check_column_count(len(regressors_by_name))
    return tuple(regressors_by_name.values())


def _check_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise build_formula_error(f"has more than {MAX_COLUMNS} coefficients; use fewer terms or levels")
