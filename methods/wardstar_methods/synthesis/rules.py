"""Constraints on synthetic rows: combinations declared `impossible`, and values that the analysis excludes."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from wardstar.data.cohorts.cohort import Mask
from wardstar.data.cohorts.encoding import evaluate_condition
from wardstar.data.readers.values import normalize_label, parse_numbers
from wardstar.errors import InvalidInputError
from wardstar.spec.analysis import Analysis
from wardstar.spec.variables import Condition, Variable, parse_iso_date, to_number
from wardstar_methods.synthesis.columns import DiscretizedColumn
from wardstar_methods.synthesis.counting import EXTRA_SLOT_COUNT, MISSING_SLOT, OTHER_SLOT, UNDECIDED_SLOT
from wardstar_methods.synthesis.params import SynthesisParams
from wardstar_methods.synthesis.pgm.factors import Scope
from wardstar_methods.synthesis.pgm.junction_tree import JunctionTree
from wardstar_methods.synthesis.pgm.model import IMPOSSIBLE_POTENTIAL, GraphicalModel, Tables


class Rules:
    """The constraints that `params.impossible`, `where` and the variable declarations put on synthetic rows."""

    def __init__(self, params: SynthesisParams, analysis: Analysis) -> None:
        self._params = params
        self._analysis = analysis

    def validate_conditions(self) -> None:
        """Raise InvalidInputError if an `impossible` condition does not match its column's type or levels."""
        for rule in self._params.impossible:
            for name, condition in rule.items():
                variable = self._analysis.variables[name]
                if problem := condition.describe_type_mismatch(variable):
                    raise InvalidInputError.for_field(f"params.impossible.{name}", problem)
                known_labels = set(map(normalize_label, variable.levels or ()))
                if known_labels and (
                    unknown_values := [
                        value for value in condition.values if normalize_label(value) not in known_labels
                    ]
                ):
                    hint = f"use one of {', '.join(variable.levels or ())}"
                    raise InvalidInputError.for_field(
                        f"params.impossible.{name}", f"`{unknown_values[0]}` is not a level; {hint}"
                    )

    def iter_thresholds(self, name: str) -> Iterator[float]:
        """Yield the values of column `name` that need a separate slot, so that no slot is only partly excluded."""
        literals = list(self._analysis.variables[name].missing)
        for condition in filter(None, [self._analysis.where.get(name), *self._get_conditions(name)]):
            literals += condition.values
            bounds = condition.at_least, condition.at_most, condition.above, condition.below
            yield from (to_number(bound) for bound in bounds if bound is not None)
        yield from (to_number(day) for day in map(parse_iso_date, literals) if day)
        yield from filter(np.isfinite, parse_numbers(pa.chunked_array([literals], pa.string())))

    def compute_allowed_slots(self, column: DiscretizedColumn) -> Mask:
        """Return, for each slot of `column`, whether a patient of the cohort could be in it.

        Raise InvalidInputError if `where` excludes all declared values.
        """
        variable, condition = self._analysis.variables[column.name], self._analysis.where.get(column.name)
        is_allowed = _match_slots(column, condition or Condition.model_construct(), variable)
        if not is_allowed[:-EXTRA_SLOT_COUNT].any():
            raise InvalidInputError.for_field(
                f"where.{column.name}", "leaves no value within the column's declaration; widen it"
            )
        is_allowed[MISSING_SLOT] = condition is None and variable.fill is None
        is_allowed[OTHER_SLOT] &= bool(variable.levels)
        is_allowed[UNDECIDED_SLOT] = False
        return is_allowed

    def classify_slots(self, column: DiscretizedColumn) -> list[tuple[bool, ...]]:
        """Return, for each slot, which `impossible` conditions it meets.

        Only slots with equal results may share a bin.
        """
        variable = self._analysis.variables[column.name]
        masks = [_match_slots(column, condition, variable) for condition in self._get_conditions(column.name)]
        return [tuple(mask[slot] for mask in masks) for slot in range(column.slot_count)]

    def build_coarsest_column(self, column: DiscretizedColumn) -> DiscretizedColumn:
        """Return `column` with the fewest bins that the rules distinguish and no missing values, for validation."""
        slot_classes = self.classify_slots(column)[:-EXTRA_SLOT_COUNT]
        distinct = list(dict.fromkeys(slot_classes))
        return column.model_copy(update={"bins": (*map(distinct.index, slot_classes), *[-1] * EXTRA_SLOT_COUNT)})

    def is_linked(self, name: str) -> bool:
        """Return whether column `name` appears in an `impossible` rule together with another column."""
        return any(name in rule and len(rule) > 1 for rule in self._params.impossible)

    def is_within_size_limit(self, columns: Sequence[DiscretizedColumn]) -> bool:
        """Return whether the tables that encode the rules over `columns` fit the model's size limit."""
        sizes = tuple(column.size for column in columns)
        return JunctionTree(sizes, self._get_rule_scopes(columns)).cell_count <= max(self._params.max_cells, sum(sizes))

    def build_potentials(self, columns: Sequence[DiscretizedColumn]) -> Tables:
        """Return potentials that give each impossible combination zero probability.

        Raise InvalidInputError if they exceed the size limit or exclude every row.
        """
        if not self.is_within_size_limit(columns):
            raise InvalidInputError.for_field(
                "params.impossible", "links too many columns; use fewer, or raise `model_size`"
            )
        potentials: dict[Scope, np.ndarray] = {}
        for scope, rule in zip(self._get_rule_scopes(columns), self._params.impossible, strict=True):
            bin_masks = []
            for column in (columns[position] for position in scope):
                slot_mask = _match_slots(column, rule[column.name], self._analysis.variables[column.name])
                bin_masks.append(np.isin(np.arange(column.size), column.coding.bins[slot_mask]))
            potentials.setdefault(scope, np.zeros([len(bin_mask) for bin_mask in bin_masks]))[np.ix_(*bin_masks)] = (
                IMPOSSIBLE_POTENTIAL
            )
        if (
            potentials
            and GraphicalModel(tuple(column.size for column in columns), potentials).log_partition
            < IMPOSSIBLE_POTENTIAL / 2
        ):
            raise InvalidInputError.for_field("params.impossible", "rules out every row; remove or narrow an entry")
        return potentials

    def _get_rule_scopes(self, columns: Sequence[DiscretizedColumn]) -> list[Scope]:
        positions = {column.name: position for position, column in enumerate(columns)}
        return [tuple(sorted(positions[name] for name in rule)) for rule in self._params.impossible]

    def _get_conditions(self, name: str) -> list[Condition]:
        return [rule[name] for rule in self._params.impossible if name in rule]


def _match_slots(column: DiscretizedColumn, condition: Condition, variable: Variable) -> Mask:
    slot_values = pa.chunked_array([column.decode_slots(np.arange(column.slot_count))])
    return evaluate_condition(slot_values, condition, variable, None)[0]
