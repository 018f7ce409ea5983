"""Rendering of charts and heatmaps as inline SVG."""

import hashlib
import io
import re
import threading
import warnings
from typing import Any

import matplotlib.style
from markupsafe import Markup
from matplotlib.figure import Figure

from wardstar.exhibits import Chart, Heatmap
from wardstar.report import plots
from wardstar.report.formatting import format_number, format_with_interval

_MAX_DESCRIBED_POINTS = 12
_RENDER_LOCK = threading.Lock()
"""Serializes rendering, because matplotlib's settings are global to the process."""


def render_svg(exhibit: Chart | Heatmap) -> Markup:
    """Return `exhibit` as an `<svg>` element whose `aria-label` describes it."""
    # The salt makes element ids unique among a page's plots and stable across renderings.
    salt = {"svg.hashsalt": hashlib.sha256(exhibit.model_dump_json().encode()).hexdigest()}
    buffer = io.StringIO()
    with _RENDER_LOCK, matplotlib.style.context(["default", plots.STYLE, salt]), warnings.catch_warnings():
        # The browser renders the text with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(layout="constrained")
        plots.draw_exhibit(figure, exhibit)
        figure.savefig(buffer, format="svg", dpi=150, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    body = re.sub(r'<g id="[^"]*"', "<g", buffer.getvalue().partition("<svg")[2])
    return Markup('<svg role="img" aria-label="{}"').format(build_alt_text(exhibit)) + Markup(body)


def build_alt_text(exhibit: Chart | Heatmap) -> str:
    """Return a description of `exhibit` for screen readers."""
    if isinstance(exhibit, Heatmap):
        values = [value for row in exhibit.values for value in row if value is not None]
        range_text = (
            f", with values from {format_number(min(values))} to {format_number(max(values))}" if values else ""
        )
        return f"Heatmap: {exhibit.title}. {len(exhibit.rows)} rows by {len(exhibit.columns)} columns{range_text}."
    point_descriptions = []
    for series in exhibit.series:
        missing_bounds = [None] * len(series.x)
        points: list[Any] = list(
            zip(series.x, series.y, series.low or missing_bounds, series.high or missing_bounds, strict=True)
        )
        points = [point for point in points if point[1] is not None]
        if exhibit.kind in ("line", "step") and len(points) > 2:
            points = [points[0], points[len(points) // 2], points[-1]]
        point_descriptions += [
            f"{series.label} {format_number(x)}: {format_with_interval(*values)}".strip() for x, *values in points
        ]
    omitted_count = len(point_descriptions) - _MAX_DESCRIBED_POINTS
    overflow_note = f"; and {omitted_count} more" if omitted_count > 0 else ""
    axes = " by ".join(filter(None, (exhibit.y_label, exhibit.x_label)))
    sentences = (
        f"{exhibit.kind.capitalize()} plot: {exhibit.title}",
        axes,
        "; ".join(point_descriptions[:_MAX_DESCRIBED_POINTS]) + overflow_note,
    )
    return " ".join(f"{sentence}." for sentence in sentences if sentence)
