from typing import Literal

from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field

from wardstar.api.catalogue import CatalogueEntry, Description
from wardstar.data.readers.values import normalize_label
from wardstar.document import Section, parse_yaml, validate_document
from wardstar.engine.registry import get_method
from wardstar.spec.analysis import Analysis
from wardstar.spec.variables import Column, Variable
from wardstar_hub.console import forms


class Inner(Section):
    size: int = 3


class Params(Section):
    column: Column
    family: Literal["a", "b"] = "a"
    robust: bool | None = None
    at: tuple[float, ...] = (0.25, 0.5)
    workload: list[list[str]] = []
    decimals: dict[str, int] = {}
    formula: str = Field("", description="A model.")
    inner: Inner | None = None


INPUTS = list(forms.generate_inputs(Params.model_json_schema(), ("params",)))
TEXTS = st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), min_size=1, max_size=12).map(str.strip)
LEVELS = st.lists(TEXTS | st.sampled_from(["null", "no", "007", "a, b", "[x", "~"]), min_size=1, max_size=5)


def round_trip_variable(*descriptions):
    row = forms.build_variable_row(
        CatalogueEntry(
            "x",
            {str(index): validate_document(Description, description) for index, description in enumerate(descriptions)},
        )
    )
    return validate_document(Variable, forms.parse_variable_rows([tuple(map(str.strip, row))])["x"])


def test_inputs_are_generated_from_schema():
    assert [(form_input.name, form_input.kind, form_input.default, form_input.options) for form_input in INPUTS] == [
        ("params.column", "text", "", None),
        ("params.family", "text", "a", ["a", "b"]),
        ("params.robust", "text", "", ["true", "false"]),
        ("params.at", "list", "0.25, 0.5", None),
        ("params.workload", "yaml", "", None),
        ("params.decimals", "yaml", "", None),
        ("params.formula", "text", "", None),
        ("params.inner.size", "text", "3", None),
    ]
    assert [form_input.name for form_input in INPUTS if form_input.is_required and form_input.names_column] == [
        "params.column"
    ]


def test_input_values_are_parsed_into_params():
    input_values = {
        "column": "age",
        "robust": "false",
        "at": "0.1, 0.9",
        "workload": "[[a, b], [c]]",
        "inner.size": "4",
    }
    input_values |= {"decimals": "{age: 0}", "formula": "y ~ a:b, [c]"}
    document = forms.parse_inputs(INPUTS, lambda name: input_values.get(name.removeprefix("params."), ""))
    assert validate_document(Params, document["params"]) == Params(
        column="age",
        robust=False,
        at=(0.1, 0.9),
        workload=[["a", "b"], ["c"]],
        decimals={"age": 0},
        formula="y ~ a:b, [c]",
        inner=Inner(size=4),
    )


def test_levels_may_hold_symbols_without_quotes():
    variables = forms.parse_variable_rows([("income", "", "", "<=50K, >50K, *, a: b, #1, men's,", "")])
    assert variables["income"]["levels"] == ["<=50K", ">50K", "*", "a: b", "#1", "men's"]


@given(LEVELS.filter(lambda levels: len({normalize_label(level) for level in levels} - {None}) == len(levels)))
def test_published_levels_round_trip_through_form_and_yaml(levels):
    assert round_trip_variable({"levels": levels}).levels == tuple(levels)
    analysis = validate_document(Analysis, {"method": "count", "variables": {"x": {"levels": levels}}})
    assert validate_document(Analysis, parse_yaml(forms.format_analysis_yaml(analysis).encode())) == analysis


@given(st.floats(-1e12, 1e12), st.floats(1e-3, 1e12))
def test_a_published_range_keeps_every_digit(low, width):
    assert round_trip_variable({"range": [low, low + width]}).range == (low, low + width)


def test_the_form_covers_every_sites_coding():
    assert round_trip_variable({"range": [18, 90]}, {"range": [30, 100], "missing": [0]}) == Variable(
        range=(18, 100), missing=("0",)
    )
    assert round_trip_variable({"levels": ["F", "m"]}, {"levels": ["f", "x"]}).levels == ("F", "m", "x")
    dated = {"range": ["2000-01-01", "2030-12-31"], "fill": "2010-01-01", "outside": "missing"}
    assert round_trip_variable(dated) == validate_document(Variable, dated)


def test_user_code_is_shown_separately_and_has_no_input():
    params = {"model": "own.py", "target": "died", "features": ["age"], "source": "import torch"}
    analysis = validate_document(Analysis, {"method": "train", "params": params, "privacy": "exact"})
    assert forms.get_user_code(analysis) == "import torch" and "torch" not in forms.format_analysis_yaml(analysis)
    names = {form_input.name for form_input in forms.generate_inputs(get_method("train").params.model_json_schema())}
    assert "target" in names and "source" not in names
