"""A query that computes several measures for every group of patients in one round, exact or private."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

import numpy as np
from msgspec import Struct

from wardstar.data.cohorts.cohort import Cohort
from wardstar.document import Section
from wardstar.engine.federation import Federation
from wardstar.method import Step, Variables
from wardstar.privacy.grouped import Grouped
from wardstar.privacy.layouts import Total
from wardstar.typing import Floats
from wardstar_methods.shared.multiword_sum import build_fraction_layout
from wardstar_methods.shared.patients import EXCLUSION_REASONS, PatientTable
from wardstar_methods.shared.reporting import UNDECIDED_WARNING, warn_if_significant

Contributions = Iterator[tuple[Any, Any]]

_ALTERED_SHARE = 1 / 16


class Measure(Protocol):
    """A set of sums over the patients of each group."""

    @property
    def tables(self) -> Sequence[tuple[int, float]]:
        """For a private query: each table's number of cells and its share of this measure's budget."""

    def compute_contributions(self, patients: PatientTable) -> Contributions:
        """For a private query: yield, for each table, every patient's cell index and value within [-1, 1]."""

    @property
    def word_count(self) -> int:
        """For an exact query: the number of integers per group."""

    def compute_exact_sums(self, patients: PatientTable) -> Floats:
        """For an exact query: return one row of `word_count` integers per group."""


@dataclass(frozen=True)
class AlteredCounts:
    """The measure that counts patients with a clipped value in `columns`, or with unused rows.

    An exact query also counts, for each column, the patients in the three masks of `find_patients_off_bounds`.
    """

    columns: tuple[str, ...]
    tables = ((1, 1.0),)

    @property
    def word_count(self) -> int:
        """One count of altered patients, and three counts per column."""
        return 1 + 3 * len(self.columns)

    def compute_contributions(self, patients: PatientTable) -> Contributions:
        """Yield the mask of altered patients as the values of the single cell."""
        yield 0, patients.find_altered(self.columns)

    def compute_exact_sums(self, patients: PatientTable) -> Floats:
        """Return each group's count of altered patients, followed by its off-bound counts for each column."""
        masks = [patients.find_altered(self.columns), *chain.from_iterable(map(patients.find_off_bounds, self.columns))]
        counts = [
            np.bincount(patients.group_codes[mask], minlength=patients.group_count)[: patients.group_count]
            for mask in masks
        ]
        return np.array(counts, np.float64).T


@dataclass(frozen=True)
class QueryPlan:
    """The measures of a query, and how it groups and excludes patients."""

    measures: Sequence[Measure]
    """The measures, which have equal shares of the budget."""
    grouping: tuple[str | None, ...]
    """The grouping columns. A group is one level of each, and None counts as a column with a single level."""
    required: tuple[str, ...] = ()
    """The columns in which a missing value excludes a patient."""
    monitored_columns: Sequence[tuple[str, ...]] = ()
    """Sets of numeric columns. Each set gets a separate warning about clipped values."""

    @property
    def shares(self) -> dict[Measure, float]:
        """The budget share of each measure, including the `AlteredCounts` of the monitored columns."""
        monitoring_share = _ALTERED_SHARE if self.monitored_columns else 0
        shares: dict[Measure, float] = {
            AlteredCounts(columns): monitoring_share / len(self.monitored_columns) for columns in self.monitored_columns
        }
        return dict.fromkeys(self.measures, (1 - monitoring_share) / len(self.measures)) | shares

    @property
    def grouping_columns(self) -> list[str]:
        """The entries of `grouping` that are not None."""
        return list(filter(None, self.grouping))

    def get_shape(self, variables: Variables) -> tuple[int, ...]:
        """Return the number of levels of each entry of `grouping`."""
        return tuple(len(variables[column].levels or ()) if column else 1 for column in self.grouping)

    def build_private_layout(self, variables: Variables) -> Grouped:
        """Return the layout of the private sum, which weights each table by the square root of its budget share."""
        tables = [
            (size, table_share * share)
            for measure, share in self.shares.items()
            for size, table_share in measure.tables
        ]
        sizes, shares = zip(*tables, strict=True)
        return Grouped(
            math.prod(self.get_shape(variables)), sizes, tuple(map(math.sqrt, shares)), len(EXCLUSION_REASONS)
        )

    def build_exact_layout(self, variables: Variables) -> Total:
        """Return the layout of the exact sum: the words of every group, then one count per exclusion reason."""
        word_count = math.prod(self.get_shape(variables)) * sum(measure.word_count for measure in self.shares)
        return build_fraction_layout(word_count + len(EXCLUSION_REASONS), word_count=1)


@dataclass(frozen=True)
class QueryResult:
    """The released sums of a grouped query, by measure."""

    federation: Federation
    plan: QueryPlan
    sums: Mapping[Measure, Floats]
    """Each array has one axis per entry of the plan's `grouping`, and a last axis for the measure's sums."""
    noise_variances: Mapping[Measure, Floats]
    """The noise variance of each entry along that last axis."""
    excluded_counts: Mapping[str, float]
    excluded_noise_variance: float

    def warn_about_data_quality(self, included_count: float, may_suppress_cells: bool = False) -> None:
        """Warn about altered and excluded patients. `included_count` is the number of patients in all groups.

        An exact count of altered patients is omitted if comparing it with a visible cell could reveal a suppressed one.
        """
        federation, plan = self.federation, self.plan
        total_count = included_count + sum(self.excluded_counts.values())
        for columns in plan.monitored_columns:
            altered_counts = self.sums[AlteredCounts(columns)][..., 0]
            noise_variance = self.noise_variances[AlteredCounts(columns)][0]
            description = (
                f"had {format_column_alternatives(columns)} clipped to its range, or rows beyond `rows_per_patient`"
            )
            description += " or in another group" if plan.grouping_columns else ""
            is_remainder_small = 0 < included_count - altered_counts.sum() < federation.min_cohort
            if not (federation.exact and (may_suppress_cells or plan.grouping_columns or is_remainder_small)):
                warn_if_significant(
                    federation, altered_counts.sum(), noise_variance * altered_counts.size, total_count, description
                )
            elif altered_counts.any():
                federation.warn(f"Some patient(s) {description}.")
        for reason, columns in (("incomplete", plan.required), ("ungrouped", tuple(plan.grouping_columns))):
            if columns:
                description = (
                    f"have no usable {format_column_alternatives(columns)} and are left out; check how it is coded"
                )
                warn_if_significant(
                    federation, self.excluded_counts[reason], self.excluded_noise_variance, total_count, description
                )
        warn_if_significant(
            federation, self.excluded_counts["undecided"], self.excluded_noise_variance, total_count, UNDECIDED_WARNING
        )


class QueryArgument[P: Section](Struct, frozen=True):
    """The argument of a grouped query's steps."""

    params: P
    guide: Mapping[str, Floats] | None = None
    """The estimates from an earlier round, which become `PatientTable.prior_estimates`."""


class GroupedQuery[P: Section]:
    """The private and exact steps of a grouped query, and the hub-side call that runs one of them.

    A site builds its plan from the approved params. The hub's copy of them determines only the size of the response.
    `name` is part of the steps' wire names.
    """

    def __init__(
        self, params_type: type[P], build_plan: Callable[[Variables, P], QueryPlan], name: str = "survey"
    ) -> None:
        self._build_plan = build_plan

        argument_type = QueryArgument[params_type]  # type: ignore[valid-type]

        def contribute_private(cohort: Cohort, argument: QueryArgument[P]) -> tuple[Any, Contributions]:
            plan = build_plan(cohort.variables, cohort.params)
            patients = PatientTable(cohort, plan.grouping_columns, plan.required, argument.guide)
            return patients.group_codes, chain.from_iterable(
                measure.compute_contributions(patients) for measure in plan.shares
            )

        def contribute_exact(cohort: Cohort, argument: QueryArgument[P]) -> Floats:
            plan = build_plan(cohort.variables, cohort.params)
            patients = PatientTable(cohort, plan.grouping_columns, plan.required)
            counts_by_code = np.bincount(patients.group_codes, minlength=patients.group_count + len(EXCLUSION_REASONS))
            excluded_counts = counts_by_code[patients.group_count :]
            sums = np.hstack([measure.compute_exact_sums(patients) for measure in plan.shares])
            return np.append(sums, excluded_counts * 1.0)

        self.private_step = Step(
            contribute_private,
            lambda variables, argument: build_plan(variables, argument.params).build_private_layout(variables),
            name=f"private_{name}",
            argument_type=argument_type,
        )
        self.exact_step = Step(
            contribute_exact,
            lambda variables, argument: build_plan(variables, argument.params).build_exact_layout(variables),
            name=f"exact_{name}",
            argument_type=argument_type,
        )
        self.steps = self.private_step, self.exact_step

    def run(
        self, federation: Federation, params: P, share: float = 1.0, prior_estimates: Mapping[str, Floats] | None = None
    ) -> QueryResult:
        """Run the query for the budget fraction `share`, and split the released sums by measure.

        `prior_estimates` is passed to the measures of a private query, as `PatientTable.prior_estimates`.
        """
        plan = self._build_plan(federation.variables, params)
        argument = {"params": params.model_dump(mode="json"), "guide": prior_estimates}
        release = federation.sum(self.exact_step if federation.exact else self.private_step, argument, share=share)
        values, excluded_counts = np.split(release.values, [-len(EXCLUSION_REASONS)])
        values = values.reshape(*plan.get_shape(federation.variables), -1)
        sums, noise_variances, start = {}, {}, 0
        for measure, measure_share in plan.shares.items():
            sizes, table_shares = zip(*measure.tables, strict=True)
            shares = np.ones(measure.word_count) if federation.exact else np.repeat(table_shares, sizes) * measure_share
            sums[measure] = values[..., start : start + len(shares)] / np.sqrt(shares)
            noise_variances[measure] = release.variance / shares
            start += len(shares)
        return QueryResult(
            federation,
            plan,
            sums,
            noise_variances,
            dict(zip(EXCLUSION_REASONS, excluded_counts, strict=True)),
            release.variance,
        )


def format_column_alternatives(columns: Sequence[str]) -> str:
    """Return the column names in backticks, joined by the word or."""
    return " or ".join(f"`{column}`" for column in columns)
