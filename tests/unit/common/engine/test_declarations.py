"""The declarations that a plug-in's `columns` function may return."""

import pytest

from wardstar.document import Section
from wardstar.engine import validation
from wardstar.errors import InvalidInputError
from wardstar.method import Method
from wardstar.spec.analysis import Analysis


@pytest.fixture
def validate_declaration(monkeypatch):
    def validate_with_plug_in(declaration, variables):
        method = Method("A plug-in.", "nothing", Section, lambda *_: None, columns=lambda *_: {"age": declaration})
        monkeypatch.setattr(validation, "get_method", lambda name: method)
        analysis = Analysis(method="custom", variables=variables, privacy="exact")
        return validation.ValidatedAnalysis.validate_analysis(analysis)

    return validate_with_plug_in


@pytest.mark.parametrize("declaration", ["range or levels", "levels or range"])
@pytest.mark.parametrize("variable", [{"range": [0, 100]}, {"levels": ["young", "old"]}])
def test_alternatives_are_accepted_in_either_order(validate_declaration, declaration, variable):
    assert validate_declaration(declaration, {"age": variable}).method_columns == ["age"]


def test_an_undeclared_column_is_reported_with_both_alternatives(validate_declaration):
    with pytest.raises(InvalidInputError, match=r"variables\.age: needs its levels or range; .*levels:.* or .*range:"):
        validate_declaration("levels or range", {})


@pytest.mark.parametrize("declaration", ["number", None, ["range"]])
def test_an_unknown_declaration_is_reported_with_the_valid_ones(validate_declaration, declaration):
    with pytest.raises(InvalidInputError, match=r"method: `custom` requires .* of `age`.*'range or levels'"):
        validate_declaration(declaration, {"age": {"range": [0, 100]}})
