import csv
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st

from wardstar.exhibits import Chart, Counts, Heatmap, Paragraph, Series, Table
from wardstar.outcome import Guarantee, Outcome
from wardstar.provenance import Provenance
from wardstar.report import descriptions, render
from wardstar.report.cost import DEFAULT_LIFETIME
from wardstar.report.page import fragments
from wardstar.report.saving import save_outcome
from wardstar.report.spreadsheet import escape_formulas
from wardstar.report.svg import render_svg
from wardstar_cli.display import report_outcome
from wardstar_node.config.node_config import LifetimeBudget

CHART_KINDS = ("line", "step", "bar", "scatter", "forest")
MARKUP = '<img src="x">$a^$&'
TABLE = Table(
    name="terms",
    title="Terms",
    columns=["term", "estimate", "=n"],
    rows=[["age", -0.123456789, np.int64(920)], ["=1+1", float("inf"), 3], ["-2", 2.5, 4]],
    note="A note.",
)


def build_outcome(*exhibits, **fields):
    defaults = {
        "id": "a1b2",
        "status": "completed",
        "method": "glm",
        "sites": ["berlin", "lyon"],
        "rounds": 1,
        "privacy": Guarantee(epsilon=1, delta=1e-6, noise_by="sites", sensitivity="enforced"),
        "provenance": Provenance(
            analysis={"method": "glm", "params": {"formula": "y ~ age"}},
            version="1.2",
            sites={"berlin": {"version": "1.1", "snapshot": "2026-03-04T06:30:00+01:00"}},
        ),
    }
    return Outcome(exhibits=list(exhibits), **defaults | fields)


def build_chart(kind, text="a", **fields):
    x = [text, "b"] if kind in ("bar", "forest") else [1, 2]
    series = [Series(label=label, x=x, y=[1, 2], low=[0.5, None], high=[2, 3]) for label in (text, "_other")]
    return Chart(kind=kind, title=text, x_label=text, y_label=text, series=series, **fields)


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


def test_saved_csv_escapes_formulas(tmp_path):
    save_outcome(build_outcome(TABLE), tmp_path, None)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["outcome.json", "report.html", "terms.csv"]
    assert list(csv.reader((tmp_path / "terms.csv").read_text().splitlines())) == [
        ["term", "estimate", "'=n"],
        ["age", "-0.123456789", "920"],
        ["'=1+1", "", "3"],
        ["-2", "2.5", "4"],
    ]
    assert Outcome.model_validate_json((tmp_path / "outcome.json").read_text()) == build_outcome(TABLE)


def test_saving_never_overwrites_result_files(tmp_path):
    save_outcome(build_outcome(TABLE, files=["report.html", "terms.csv"]), tmp_path, str.encode)
    assert [(tmp_path / name).read_text() for name in ("report.html", "terms.csv")] == ["report.html", "terms.csv"]


def test_arrow_table_formulas_are_escaped():
    texts = ["=A1", " @x", "-1.5e3", "-1+A1", "plain", None]
    table = pa.table({"+text": texts, "level": pa.array(texts).dictionary_encode(), "number": [-1.5] * 6})
    escaped = ["'=A1", "' @x", "-1.5e3", "'-1+A1", "plain", None]
    assert escape_formulas(table).to_pydict() == {"'+text": escaped, "level": escaped, "number": [-1.5] * 6}
    assert escape_formulas(table.slice(0, 0)).num_rows == 0


def test_frames_keep_every_digit_and_type():
    expected = pd.DataFrame({"term": ["age", "=1+1", "-2"], "estimate": [-0.123456789, None, 2.5], "=n": [920, 3, 4]})
    pd.testing.assert_frame_equal(build_outcome(TABLE).frames["terms"], expected)


def test_the_terminal_shows_tables_and_json_does_not(capsys):
    report_outcome(build_outcome(TABLE, result={"a": 1}), as_json=False)
    assert re.search(r"Terms\nterm +estimate +=n\nage +-0\.123 +920\n.*A note", capsys.readouterr().out, re.S)
    report_outcome(build_outcome(TABLE, result={"a": 1}), as_json=True)
    output = json.loads(capsys.readouterr().out)
    assert (output["result"], "exhibits" in output) == ({"a": 1}, False)
    with pytest.raises(typer.Exit):
        report_outcome(build_outcome(status="failed"), as_json=False)


def test_single_estimate_is_printed_on_one_line(capsys):
    table = Table(name="mean", title="Mean", columns=["estimate"], rows=[[5.0]])
    report_outcome(build_outcome(table, result={"estimate": 5.0, "std_error": 0.5, "interval": [4, 6]}), as_json=False)
    assert capsys.readouterr().out.startswith("glm: 5.000 (95% interval 4.000 to 6.000)\nSites:")


def test_a_wide_table_is_printed_in_blocks_that_fit(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "40")
    numbers = list(range(1000, 1012))
    wide = Table(name="t", title="", columns=["name", *"abcdefghijkl"], rows=[["row", *numbers]])
    report_outcome(build_outcome(wide), as_json=False)
    lines = [line.split()[1:] for line in capsys.readouterr().out.splitlines() if line.startswith("row")]
    assert (len(lines), [int(cell) for line in lines for cell in line]) == (2, numbers)


def test_report_describes_methods_sites_and_cost():
    text = "".join(
        ParsedPage(render(build_outcome(TABLE, Paragraph(text="We fitted it."), warnings=["Few `x`."]))).texts
    )
    expected = (
        "We fitted it. The analysis ran with Wardstar 1.2 across 2 sites (berlin, lyon).",
        "secure sum",
        "The sites added the noise",
        "1.6% of the default lifetime budget",
        "Wardstar 1.1, snapshot taken 2026-03-04 05:30 UTC",
        "formula: y ~ age",
        "Few x.",
    )
    assert [fragment for fragment in expected if fragment not in text] == []
    assert DEFAULT_LIFETIME.model_dump(exclude_none=True) == LifetimeBudget().model_dump()


def test_exact_simulation_claims_no_guarantee():
    html = render(build_outcome(id=None, privacy="exact", result={"answer": 42}))
    assert all(fragment in html for fragment in ("was rehearsed", "not differentially private", "42"))
    assert "ε =" not in html


@pytest.mark.parametrize(("delta", "rounds", "share"), [(1e-6, 200, "1.6%"), (0, 1, "14.6%")])
def test_user_code_cost_depends_on_its_noise_mechanism(delta, rounds, share):
    guarantee = Guarantee(epsilon=1, delta=delta, noise_by="hub", sensitivity="declared")
    assert f"or {share}" in descriptions.describe_cost([build_outcome(privacy=guarantee, rounds=rounds)])


def test_a_study_has_its_parts_in_order_and_their_total_cost():
    failed = build_outcome(status="rejected", privacy=None, error="lyon said no")
    html = render([("First", build_outcome(TABLE)), ("Second", build_outcome(TABLE)), ("Third", failed)], title="Trial")
    assert re.findall(r"<h[12]>(.*?)<", html) == ["Trial", "1. First", "2. Second", "3. Third"]
    text = "".join(ParsedPage(html).texts)
    assert all(fragment in text for fragment in ("At most ε = 1.46, δ = 1e-06 at each site, or 3.2%", "lyon said no"))
    assert fragments().table(TABLE) in html


def test_report_escapes_user_text_and_has_no_external_resources():
    exhibits = [
        *(build_chart(kind, MARKUP) for kind in CHART_KINDS),
        build_chart("step", counts=Counts(title=MARKUP, x=[1], rows=[[MARKUP], [2]])),
        Heatmap(title=MARKUP, rows=[MARKUP], columns=[MARKUP, "\0"], values=[[0.5, None]], limits=(-1, 1)),
        Table(name="t", title=MARKUP, columns=[MARKUP], rows=[[MARKUP]], note=f"`{MARKUP}`"),
        Paragraph(text=MARKUP),
    ]
    provenance = Provenance(analysis={"purpose": MARKUP}, version=MARKUP, sites={})
    html = render({MARKUP: build_outcome(*exhibits, warnings=[MARKUP], provenance=provenance)}, title=MARKUP)
    page = ParsedPage(html)
    assert not {tag for tag, _ in page.tags} & {"img", "script", "link"}
    links = [value for _, attrs in page.tags for name, value in attrs.items() if name.endswith(("href", "src"))]
    assert all(link.startswith(("#", "data:")) for link in links)
    assert "\0" not in html
    plots = re.findall(r"<svg.*?</svg>", html, re.S)
    assert len(plots) == 7
    for plot in map(ParsedPage, plots):
        assert MARKUP in plot.texts
        assert plot.tags[0][1]["aria-label"]
    assert "_other" in ParsedPage(plots[0]).texts


def test_plot_rendering_is_thread_safe_and_restores_settings():
    charts = [build_chart(kind, log=True, reference=1) for kind in CHART_KINDS]
    with matplotlib.rc_context({"text.usetex": True}):
        before = dict(matplotlib.rcParams)
        with ThreadPoolExecutor(5) as pool:
            concurrent_svgs = list(pool.map(render_svg, charts))
        assert dict(matplotlib.rcParams) == before
    assert concurrent_svgs == list(map(render_svg, charts))


def test_display_module_does_not_import_heavy_libraries():
    code = "import sys, wardstar_cli.display; print({'matplotlib', 'jinja2', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.sampled_from(CHART_KINDS), st.booleans(), st.lists(st.tuples(*[st.none() | st.floats()] * 3), max_size=3))
def test_any_numbers_can_be_drawn(kind, log, points):
    y, low, high = ([point[index] for point in points] for index in range(3))
    series = Series(x=list(range(len(points))), y=y, low=low, high=high)
    assert render_svg(Chart(kind=kind, title="Title", series=[series], log=log)).rstrip().endswith("</svg>")


def test_long_bar_labels_are_not_truncated():
    name = "not excluded for earlier stroke (any stroke from any time before to the index date)"
    markup = render_svg(Chart(kind="bar", title="Attrition", series=[Series(x=["everyone", name], y=[9, 5])]))
    assert name in " ".join(re.findall(r">([^<]+)</text>", markup))


def test_differing_definitions_are_shown_per_analysis():
    def build_outcome_with_formula(formula):
        analysis = {"method": "mean", "derive": {"x": {"formula": formula}}}
        return build_outcome(TABLE, provenance=Provenance(analysis=analysis, version="1.2", sites={}))

    html = render({"One": build_outcome_with_formula("age + 1"), "Two": build_outcome_with_formula("age + 2")})
    assert html.index('part-1">\n') < html.index("age + 1.") < html.index('part-2">\n') < html.index("age + 2.")


def test_table_with_many_columns_gets_the_wide_class():
    assert 'class="wide"' in fragments().table(Table(name="t", title="T", columns=list("abcdefghi"), rows=[[1] * 9]))
