"""The HTML report: a single file with no scripts and no external resources."""

import json
import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from functools import cache
from typing import Any

import yaml
from markupsafe import Markup, escape
lazy from jinja2 import Environment, PackageLoader, StrictUndefined

from wardstar.exhibits import Chart, Heatmap
from wardstar.outcome import Outcome
from wardstar.report import descriptions, formatting
from wardstar.terminal import escape_unprintable
lazy from wardstar.report.svg import render_svg

MAX_ROWS = 500
"""The maximum number of rows shown per table. The table's CSV file has all rows."""
_MAX_EXCERPT_LENGTH = 20_000


def render(
    outcomes: Outcome | Mapping[str, Outcome] | Iterable[tuple[str, Outcome]],
    title: str | None = None,
    ethics: str = "",
) -> str:
    """Return the HTML report of one outcome, or of a study's outcomes, given in order with their titles."""
    template = _get_environment().get_template("report.html")
    if isinstance(outcomes, Outcome):
        return template.render(title=title or _get_default_title(outcomes), outcome=outcomes, ethics=ethics)
    parts = list(outcomes.items() if isinstance(outcomes, Mapping) else outcomes)
    return template.render(title=title or "Study report", parts=parts, ethics=ethics)


def fragments() -> Any:
    """Return the macros of templates/fragments.html for use in other pages. templates/report.css styles their HTML."""
    return _get_environment().get_template("fragments.html").module


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_unprintable(value) if type(value) is str else value,
    )
    environment.globals |= {"formatting": formatting, "descriptions": descriptions, "MAX_ROWS": MAX_ROWS}
    environment.filters |= {
        "svg": _render_svg,
        "yaml": _format_yaml,
        "moment": format_timestamp,
        "excerpt": _format_excerpt,
        "prose": format_prose,
    }
    return environment


def _get_default_title(outcome: Outcome) -> str:
    titles = (exhibit.title for exhibit in outcome.exhibits if exhibit.kind != "paragraph")
    return next(titles, f"Result of {outcome.method}")


def _render_svg(exhibit: Chart | Heatmap) -> str:
    """Call `render_svg`. Registering it as a filter directly would import matplotlib for every page."""
    return render_svg(exhibit)


def format_prose(text: str) -> Markup:
    """Escape `text` as HTML, with names in backticks marked up as code.

    Values of ε and δ are made non-breaking, because a browser would wrap 1e-06 at its minus sign.
    """
    html = re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(escape_unprintable(text))))
    return Markup(re.sub(r"[εδ] = [\d.e+-]*\d", r'<span class="whole">\g<0></span>', html))


def _format_yaml(analysis: dict[str, Any]) -> str:
    return yaml.safe_dump(analysis, sort_keys=False, allow_unicode=True, default_flow_style=None, width=72)


def format_timestamp(timestamp: datetime) -> str:
    """Format `timestamp` in UTC, to the minute."""
    return f"{timestamp.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def _format_excerpt(result: Any) -> str:
    text = result if isinstance(result, str) else json.dumps(result, indent=2, ensure_ascii=False)
    return text if len(text) <= _MAX_EXCERPT_LENGTH else f"{text[:_MAX_EXCERPT_LENGTH]}\n… outcome.json has the rest."
