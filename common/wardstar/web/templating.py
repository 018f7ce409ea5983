"""The consoles' Jinja environment, which escapes all untrusted text."""

import re
from base64 import b64encode
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from wardstar.exhibits import Chart, Heatmap
from wardstar.report.page import format_prose, format_timestamp
from wardstar.terminal import escape_unprintable
lazy from wardstar.report.svg import build_alt_text, render_svg


def build_environment(package: str, **template_globals: Any) -> Environment:
    """Return an environment with `template_globals` that loads the templates of `package`, then the shared ones."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader(__package__)]),
        autoescape=True,
        undefined=StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_unprintable(value) if type(value) is str else value,
    )
    environment.globals |= template_globals
    environment.filters |= {
        "sentence": _format_sentence,
        "prose": format_prose,
        "moment": _format_time_value,
        "image": _render_image,
    }
    return environment


def _format_sentence(text: str) -> Markup:
    """Capitalize and punctuate a message. A leading field name keeps its case."""
    first_character = text[:1] if re.match(r"\S+:", text) else text[:1].upper()
    return format_prose(first_character + text[1:] + ("" if text.endswith((".", "?")) else "."))


def _format_time_value(timestamp: datetime | float | str) -> str:
    if isinstance(timestamp, str):
        timestamp = datetime.fromisoformat(timestamp)
    elif not isinstance(timestamp, datetime):
        timestamp = datetime.fromtimestamp(timestamp, UTC)
    return format_timestamp(timestamp)


def _render_image(exhibit: Chart | Heatmap) -> Markup:
    return _render_cached_image(type(exhibit), exhibit.model_dump_json())


@lru_cache(maxsize=32)
def _render_cached_image(exhibit_class: type[Chart | Heatmap], exhibit_json: str) -> Markup:
    """Render an exhibit as an `<img>` data URL: an inline SVG's styles would need a looser Content-Security-Policy."""
    exhibit = exhibit_class.model_validate_json(exhibit_json)
    encoded_svg = b64encode(render_svg(exhibit).encode()).decode()
    return Markup('<img src="data:image/svg+xml;base64,{}" alt="{}">').format(
        encoded_svg, escape_unprintable(build_alt_text(exhibit))
    )
