"""Table 1 in publication format. It has no intervals, so a figure that is dominated by noise is left blank."""

from collections.abc import Iterator

from wardstar.engine.federation import Federation
from wardstar.exhibits import Cell, Table
from wardstar.method import Estimate, Variables
from wardstar_methods.shared.counts import Frequency
from wardstar_methods.shared.dates import append_date_unit, format_date_cells
from wardstar_methods.shared.groups import INTERVAL_COLUMNS, GroupedResults, get_range, to_cells
from wardstar_methods.shared.intervals import is_above_noise
from wardstar_methods.statistics.characteristics import GroupSummary, NumericSummary, OptionalEstimate

_MAX_INTERVAL_FRACTION = 1 / 3
"""A private mean or proportion is left blank if its interval is wider than this fraction of its possible range."""
_EXACT_NOTE = "A blank is withheld or does not apply. Where the missing are withheld, the mean and SD are rounded."
_PRIVATE_NOTE = (
    "Every figure includes noise, so counts need not add up to the group's size, nor percentages to 100. "
    "A blank is lost in the noise or does not apply. The table of intervals has each figure's limits."
)


def show_table1(federation: Federation, groups: GroupedResults[GroupSummary], is_weighted: bool) -> None:
    """Show Table 1, and warn if any figure is left blank because of noise."""
    blanked_estimates: list[Estimate] = []

    def get_value(estimate: OptionalEstimate, is_reliable: bool = True, factor: float = 1) -> float | None:
        if isinstance(estimate, Estimate) and not (is_reliable or federation.exact):
            blanked_estimates.append(estimate)
            return None
        return None if estimate is None else factor * estimate.estimate

    def get_value_if_precise(estimate: OptionalEstimate, low: float, high: float, factor: float = 1) -> float | None:
        max_width = _MAX_INTERVAL_FRACTION * (high - low)
        is_wide = isinstance(estimate, Estimate) and estimate.interval[1] - estimate.interval[0] > max_width
        return get_value(estimate, not is_wide, factor)

    def get_count(estimate: Estimate | None, is_reliable: bool = False) -> int | None:
        number = get_value(
            estimate, is_reliable or (estimate is not None and is_above_noise(estimate.estimate, estimate.std_error**2))
        )
        return None if number is None else round(number)

    def build_frequency_cells(frequency: Frequency, weighted: Estimate | None = None) -> list[Cell]:
        percent = get_value_if_precise(frequency.proportion, 0, 1, 100)
        return [get_count(frequency.count, percent is not None), percent, get_value_if_precise(weighted, 0, 1, 100)]

    def build_rows(group: GroupSummary) -> dict[str, list[Cell]]:
        rows: dict[str, list[Cell]] = {"Patients, n": [get_count(group.patients), None, None]}
        for column, summary in group.columns.items():
            if isinstance(summary, NumericSummary):
                bounds = get_range(federation.variables, column)
                mean = get_value_if_precise(summary.mean, *bounds)
                weighted = get_value_if_precise(summary.weighted_mean, *bounds)
                has_sd = mean is not None and isinstance(summary.sd, Estimate) and summary.sd.interval[0] > 0
                variable = federation.variables[column]
                mean_cell, weighted_mean_cell = format_date_cells(variable, [mean, weighted])
                rows[append_date_unit(variable, f"{column}, mean and SD")] = [
                    mean_cell,
                    get_value(summary.sd, has_sd),
                    weighted_mean_cell,
                ]
            else:
                for name, level in summary.levels.items():
                    rows[f"{column} = {name}, n and %"] = build_frequency_cells(level, level.weighted_proportion)
            rows[f"{column} missing, n and %"] = build_frequency_cells(summary.missing)
        return rows

    headings = ["n or mean", "% or SD", "weighted"][: 3 if is_weighted else 2]
    rows_by_level = {level: build_rows(group) for level, group in groups.list_visible()}
    columns = [f"{level}: {text}" if level else text for level in rows_by_level for text in headings]
    federation.show(
        Table(
            name="table1",
            title=groups.format_title("Characteristics of the patients"),
            columns=["characteristic", *columns],
            rows=[
                [name, *(cell for group_rows in rows_by_level.values() for cell in group_rows[name][: len(headings)])]
                for name in next(iter(rows_by_level.values()), {})
            ],
            note=_EXACT_NOTE if federation.exact else _PRIVATE_NOTE,
        )
    )
    if blanked_estimates:
        federation.warn(
            "Some figures of the table are lost in the noise and left blank; "
            "use more patients or budget, fewer columns, or narrower ranges."
        )


def build_intervals_table(variables: Variables, groups: GroupedResults[GroupSummary]) -> Table:
    """Return the table of every figure of Table 1 with its 95% interval."""
    variables_by_label = {
        f"{name}, {kind}": variables[name] for name in variables for kind in ("mean", "weighted mean")
    }

    def build_rows(group: GroupSummary) -> list[list[Cell]]:
        figures = ((name, to_cells(estimate)) for name, estimate in _iterate_estimates(group) if estimate)
        return [
            [name, *(format_date_cells(variables_by_label[name], row) if name in variables_by_label else row)]
            for name, row in figures
        ]

    title = "The characteristics with 95% intervals"
    return groups.build_table("intervals", title, ["characteristic", "estimate", *INTERVAL_COLUMNS], build_rows)


def _iterate_estimates(group: GroupSummary) -> Iterator[tuple[str, OptionalEstimate]]:
    yield "Patients, n", group.patients
    for column, summary in group.columns.items():
        if isinstance(summary, NumericSummary):
            yield f"{column}, mean", summary.mean
            yield f"{column}, SD", summary.sd
            yield f"{column}, weighted mean", summary.weighted_mean
        else:
            for name, level in summary.levels.items():
                yield f"{column} = {name}, n", level.count
                yield f"{column} = {name}, proportion", level.proportion
                yield f"{column} = {name}, weighted proportion", level.weighted_proportion
        yield f"{column} missing, proportion", summary.missing.proportion
