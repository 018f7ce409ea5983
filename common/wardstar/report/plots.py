"""Drawing of charts and heatmaps on matplotlib figures. Series differ in line style or marker as well as in colour."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from wardstar.exhibits import Chart, Counts, Heatmap, Series
from wardstar.report.formatting import format_number, format_with_interval
from wardstar.terminal import escape_unprintable
from wardstar.typing import Floats

TEXT_COLOUR, AXIS_COLOUR, GRID_COLOUR = "#1c2530", "#5b6673", "#e4e8ec"
# The Okabe-Ito palette without its yellow, which is too pale for a line.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
LINE_STYLES = ("solid", (0, (5, 1.5)), (0, (1.2, 1.2)), (0, (5, 1.5, 1, 1.5)))
MARKERS = "osD^v"
HATCHES = ("", "////", "....", "xxxx")
STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "text.color": TEXT_COLOUR,
    "axes.labelcolor": TEXT_COLOUR,
    "axes.edgecolor": AXIS_COLOUR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": GRID_COLOUR,
    "hatch.linewidth": 0.5,
    "legend.frameon": False,
    "lines.linewidth": 1.6,
    "lines.markersize": 5,
    "xtick.color": AXIS_COLOUR,
    "ytick.color": AXIS_COLOUR,
    "xtick.labelcolor": TEXT_COLOUR,
    "ytick.labelcolor": TEXT_COLOUR,
}

_WIDTH_INCHES = 7.2
_LINE_HEIGHT_INCHES = 0.2
"""The height of one line of text."""
_MAX_LABEL_LENGTH = 36
_MAX_TICK_LABEL_LENGTH = 24
_MAX_WRAPPED_LABEL_LENGTH = 300
_MAX_LEGEND_ENTRIES = 24
_MAX_TICKS = 50
_WIDTH_CHARACTERS = 80
_MAX_MAGNITUDE = 1e100
"""Larger values are not drawn, because matplotlib overflows on an axis that approaches the float limit."""


def draw_exhibit(figure: Figure, exhibit: Chart | Heatmap) -> None:
    """Draw `exhibit` on `figure`, and resize the figure to fit."""
    if isinstance(exhibit, Heatmap):
        _draw_heatmap(figure, exhibit)
        return
    if _needs_horizontal_bars(exhibit):
        _draw_horizontal_bars(figure, exhibit)
        return
    artists = (_draw_forest if exhibit.kind == "forest" else _draw_vertical_chart)(figure, exhibit)
    legend_entries = [
        (artist, _format_label(series.label))
        for artist, series in zip(artists, exhibit.series, strict=True)
        if series.label
    ]
    if len(exhibit.series) > 1 and 0 < len(legend_entries) <= _MAX_LEGEND_ENTRIES:
        handles, labels = zip(*legend_entries, strict=True)
        column_count = max(1, _WIDTH_CHARACTERS // (max(map(len, labels)) + 10))
        figure.legend(handles, labels, loc="outside upper center", ncols=column_count, handlelength=2.6)
        figure.set_figheight(figure.get_figheight() + _LINE_HEIGHT_INCHES * -(-len(labels) // column_count))


def _needs_horizontal_bars(chart: Chart) -> bool:
    """Return whether `chart` is a plain single-series bar chart with category names too long for tick labels."""
    is_plain = not (chart.log or chart.limits or chart.counts) and chart.reference is None
    names = chart.series[0].x if chart.kind == "bar" and len(chart.series) == 1 and is_plain else []
    return len(names) <= _MAX_TICKS and any(
        isinstance(name, str) and len(name) > _MAX_TICK_LABEL_LENGTH for name in names
    )


def _draw_horizontal_bars(figure: Figure, chart: Chart) -> None:
    (series,) = chart.series
    labels = [textwrap.wrap(_format_label(str(name), _MAX_WRAPPED_LABEL_LENGTH), 48) for name in series.x]
    figure.set_size_inches(_WIDTH_INCHES, 0.8 + _LINE_HEIGHT_INCHES * len(labels) * max(2, *map(len, labels)))
    axes, positions, (y, low, high) = figure.add_subplot(), range(len(labels)), _get_series_arrays(series, log=False)
    axes.barh(positions, y, color=COLOURS[0], alpha=0.75)
    axes.hlines(positions, low, high, color=TEXT_COLOUR, linewidth=1, zorder=3)
    axes.set_yticks(positions, ["\n".join(lines) for lines in labels])
    axes.set(
        xlabel=_format_label(chart.y_label, 50), ylabel=_format_label(chart.x_label), ylim=(len(labels) - 0.5, -0.5)
    )
    axes.grid(axis="x")


def _draw_vertical_chart(figure: Figure, chart: Chart) -> list[Any]:
    counts_height = _LINE_HEIGHT_INCHES * (len(chart.series) + 1) if chart.counts and chart.series else 0
    figure.set_size_inches(_WIDTH_INCHES, 3.6 + counts_height)
    axes = figure.add_subplot(
        *([figure.add_gridspec(2, height_ratios=[3.1, counts_height])[0]] if counts_height else [])
    )
    categories = (
        _index_categories(chart) if any(isinstance(x, str) for series in chart.series for x in series.x) else {}
    )
    positions = [
        np.array([categories[x] for x in series.x] if categories else series.x, float) for series in chart.series
    ]
    gap = min(np.diff(np.unique(np.concatenate([[], *positions]))), default=1.0)
    artists = [
        _draw_series(axes, chart, index, x, gap * (0.8 if categories else 0.94)) for index, x in enumerate(positions)
    ]
    if categories:
        _set_category_ticks(axes.xaxis, list(categories), width_characters=_WIDTH_CHARACTERS)
    elif all((x % 1 == 0).all() for x in positions):
        axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if chart.kind == "step":
        axes.margins(x=0.01)
    if chart.log:
        axes.set_yscale("log")
        _set_log_ticks(axes.yaxis)
    if chart.limits:
        margin = 0 if chart.log else (chart.limits[1] - chart.limits[0]) / 50
        axes.set_ylim(chart.limits[0], chart.limits[1] + margin)
    if chart.reference is not None:
        axes.axhline(chart.reference, color=AXIS_COLOUR, linewidth=0.9, linestyle=(0, (4, 3)))
    axes.set(xlabel=_format_label(chart.x_label, _WIDTH_CHARACTERS), ylabel=_format_label(chart.y_label, 50))
    axes.grid(axis="y")
    if chart.counts and chart.series:
        _draw_counts(figure.add_subplot(axes.get_gridspec()[1]), axes, chart.counts, chart.series)  # type: ignore[index]
    return artists


def _draw_series(axes: Axes, chart: Chart, index: int, x: Floats, group_width: float) -> Any:
    y, low, high = _get_series_arrays(chart.series[index], chart.log)
    colour = _get_cyclic(COLOURS, index)
    if chart.kind == "bar":
        width = group_width / len(chart.series)
        x = x + width * (index + 0.5) - group_width / 2
        axes.vlines(x, low, high, color=TEXT_COLOUR, linewidth=1, zorder=3)
        return axes.bar(
            x, y, width, color=colour, alpha=0.75, hatch=_get_cyclic(HATCHES, index), edgecolor="white", lw=0
        )
    if chart.kind == "scatter":
        axes.vlines(x, low, high, color=colour, linewidth=1, alpha=0.6)
        return axes.plot(x, y, linestyle="", marker=_get_cyclic(MARKERS, index), color=colour, alpha=0.85)[0]
    is_step = chart.kind == "step"
    axes.fill_between(x, low, high, step="post" if is_step else None, color=colour, alpha=0.15, linewidth=0)
    marker = _get_cyclic(MARKERS, index) if not is_step and np.isfinite(y).sum() <= 25 else ""
    style = "steps-post" if is_step else "default"
    return axes.plot(
        x, y, color=colour, linestyle=_get_cyclic(LINE_STYLES, index), marker=marker, markersize=4, drawstyle=style
    )[0]


def _draw_counts(axes: Axes, chart_axes: Axes, counts: Counts, series: Sequence[Series]) -> None:
    chart_axes.set_xticks(counts.x, [f"{x:g}" for x in counts.x])
    axes.set(xlim=chart_axes.get_xlim(), ylim=(len(series) - 0.5, -0.5), xticks=[])
    axes.set_yticks(range(len(series)), [_format_label(one_series.label, 20) for one_series in series])
    axes.set_title(_format_label(counts.title), loc="left", fontsize=9, fontweight="bold")
    axes.tick_params(length=0, pad=24)
    axes.set_frame_on(False)
    for index, (row, label) in enumerate(zip(counts.rows, axes.get_yticklabels(), strict=False)):
        label.set_color(_get_cyclic(COLOURS, index))
        for x, cell in zip(counts.x, row, strict=False):
            axes.text(x, index, _format_label(format_number(cell)), ha="center", va="center", fontsize=8.5)


def _draw_forest(figure: Figure, chart: Chart) -> list[Artist]:
    categories = _index_categories(chart)
    entries = [(categories[x], index) for index, series in enumerate(chart.series) for x in series.x]
    rows = {entry: row for row, entry in enumerate(sorted(set(entries)))}
    figure.set_size_inches(_WIDTH_INCHES, 0.8 + 0.26 * min(len(rows), 400))
    axes = figure.add_subplot()
    if chart.log:
        axes.set_xscale("log")
    start, end = _compute_forest_limits(chart)
    artists: list[Artist] = []
    estimate_labels: dict[float, str] = {}
    for index, series in enumerate(chart.series):
        positions = np.array([rows[categories[x], index] for x in series.x], float)
        (y, low, high), colour = _get_series_arrays(series, chart.log), _get_cyclic(COLOURS, index)
        if series.low and series.high:
            # Draw an arrow for an interval bound that is missing or outside the axis limits.
            has_bound = np.array([bounds != (None, None) for bounds in zip(series.low, series.high, strict=True)])
            has_interval = np.isfinite(y) & has_bound
            line_starts, line_ends = np.fmax(low, start)[has_interval], np.fmin(high, end)[has_interval]
            axes.hlines(positions[has_interval], line_starts, line_ends, color=colour)
            for edge, is_clipped, arrow in ((start, ~(low >= start), "<"), (end, ~(high <= end), ">")):
                arrow_y = positions[has_interval & is_clipped]
                axes.plot(np.full(len(arrow_y), edge), arrow_y, arrow, color=colour, clip_on=False, in_layout=False)
        artists += axes.plot(y, positions, linestyle="", marker=_get_cyclic(MARKERS, index), color=colour)
        missing_bounds = [None] * len(positions)
        lows, highs = series.low or missing_bounds, series.high or missing_bounds
        texts = map(format_with_interval, series.y, lows, highs, strict=False)
        estimate_labels |= dict(zip(positions, texts, strict=True))
    if chart.reference is not None:
        axes.axvline(chart.reference, color=AXIS_COLOUR, linewidth=0.9, linestyle=(0, (4, 3)), zorder=1)
    axes.set(xlim=(start, end), ylim=(len(rows) - 0.4, -0.6), xlabel=_format_label(chart.y_label, 50))
    edges = np.searchsorted([name for name, _ in rows], range(len(categories) + 1)) - 0.5
    axes.set_yticks((edges[:-1] + edges[1:]) / 2, [_format_label(format_number(name)) for name in categories])
    for edge in edges[1:-1] if len(rows) > len(categories) else ():
        axes.axhline(edge, color=GRID_COLOUR, linewidth=0.8, zorder=0)
    if chart.log:
        _set_log_ticks(axes.xaxis)
    else:
        axes.locator_params("x", nbins=6)
    estimate_axis = axes.secondary_yaxis("right")
    estimate_axis.set_ticks(list(estimate_labels), [_format_label(text) for text in estimate_labels.values()])
    for axis in (axes, estimate_axis):
        axis.tick_params(axis="y", length=0, pad=8)
        axis.spines[["left", "right"]].set_visible(False)
    axes.grid(axis="x")
    return artists


def _compute_forest_limits(chart: Chart) -> tuple[float, float]:
    """Return axis limits that contain every estimate, but clip a very wide interval to keep the others readable."""
    if chart.limits:
        return chart.limits
    y, low, high = np.hstack([np.empty((3, 0)), *(_get_series_arrays(series, chart.log) for series in chart.series)])
    required_values = np.append(y, _to_plottable_array([chart.reference], chart.log))
    required_values, low, high = (np.log(values) if chart.log else values for values in (required_values, low, high))
    widths = (high - low)[high > low]
    is_finite = np.isfinite(required_values)
    required_values = required_values[is_finite] if is_finite.any() else np.zeros(1)
    max_extent = np.ptp(required_values) + 2 * float(np.median(widths)) if len(widths) else np.inf
    min_start, max_end = required_values.min() - max_extent, required_values.max() + max_extent
    bounds = np.clip(np.concatenate([required_values, low, high]), min_start, max_end)
    start, end = np.nanmin(bounds), np.nanmax(bounds)
    margin = max((end - start) / 20, abs(end) * 1e-9) if end > start else max(abs(end), 1) / 2
    limits = np.array([start - margin, end + margin])
    start, end = np.exp(np.clip(limits, -300, 300)) if chart.log else limits
    return start, end


def _draw_heatmap(figure: Figure, heatmap: Heatmap) -> None:
    row_count, column_count = len(heatmap.rows), len(heatmap.columns)
    values = np.array(heatmap.values, float).reshape(row_count, column_count)
    low, high = heatmap.limits
    figure.set_size_inches(min(_WIDTH_INCHES, 2.8 + 0.7 * column_count), min(1.3 + 0.4 * row_count, 6.8))
    axes = figure.add_subplot(facecolor=GRID_COLOUR)
    if not values.size:
        return
    is_small = row_count <= 16 and column_count <= 12
    palette = "RdBu_r" if low < 0 < high else "Blues"
    mesh = axes.pcolormesh(*(np.arange(size + 1) - 0.5 for size in (column_count, row_count)), values, cmap=palette)
    mesh.set(clim=(low, high), edgecolor="white" if is_small else "face", linewidth=0.5, rasterized=values.size > 900)
    _set_category_ticks(axes.xaxis, heatmap.columns, width_characters=min(8 * column_count, 60))
    _set_category_ticks(axes.yaxis, heatmap.rows)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.colorbar(mesh, shrink=0.85, aspect=25).ax.spines[:].set_visible(False)
    for row, column in np.argwhere(np.isfinite(values)).tolist() if is_small else ():
        value = float(values[row, column])
        is_dark = np.dot(mesh.to_rgba(np.array([value]))[0, :3], (0.3, 0.59, 0.11)) < 0.5
        text = f"{value:z.2f}" if 0.5 <= high - low <= 2 else format_number(value)
        axes.text(column, row, text, ha="center", va="center", fontsize=8, color="white" if is_dark else TEXT_COLOUR)


def _index_categories(chart: Chart) -> dict[str | float, int]:
    return {name: index for index, name in enumerate(dict.fromkeys(x for series in chart.series for x in series.x))}


def _set_category_ticks(axis: Axis, names: Sequence[str | float], width_characters: float = np.inf) -> None:
    """Label `axis` with `names`, rotated if they need more than `width_characters` side by side."""
    positions = range(0, len(names), -(-len(names) // _MAX_TICKS))
    labels = [_format_label(format_number(names[index]), _MAX_TICK_LABEL_LENGTH) for index in positions]
    rotation_options: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    needs_rotation = (max(map(len, labels)) + 1) * len(labels) > width_characters
    axis.set_ticks(
        positions, labels, fontsize=9 if len(labels) <= 25 else 7, **(rotation_options if needs_rotation else {})
    )


def _set_log_ticks(axis: Axis) -> None:
    start, end = axis.get_view_interval()
    decades = np.log10(end) - np.log10(start)
    log_locator = ticker.LogLocator(subs=(1, 2, 5) if decades < 2.5 else (1,), numticks=8)
    axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]) if decades < 0.9 else log_locator)
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(ticker.NullLocator())


def _get_series_arrays(series: Series, log: bool) -> tuple[Floats, Floats, Floats]:
    missing_bounds = [None] * len(series.x)
    return (
        _to_plottable_array(series.y, log),
        _to_plottable_array(series.low or missing_bounds, log),
        _to_plottable_array(series.high or missing_bounds, log),
    )


def _to_plottable_array(values: Sequence[float | None], log: bool) -> Floats:
    """Convert `values` to floats, with NaN for those that are missing or that the axis cannot show."""
    floats = np.array(values, float)
    lower_limit = 1 / _MAX_MAGNITUDE if log else -_MAX_MAGNITUDE
    return np.where((floats > lower_limit) & (floats < _MAX_MAGNITUDE), floats, np.nan)


def _get_cyclic(choices: Sequence[Any], index: int) -> Any:
    return choices[index % len(choices)]


def _format_label(text: str, max_length: int = _MAX_LABEL_LENGTH) -> str:
    line = " ".join(escape_unprintable(text).split())
    return line if len(line) <= max_length else f"{line[: max_length // 2]}…{line[1 - max_length // 2 :]}"
