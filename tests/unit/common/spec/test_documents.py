"""Parsing and validation of analysis and study files."""

import json

import numpy as np
import pytest
import yaml

from support.requirements import REPOSITORY_ROOT
from support.serialization_samples import ANALYSES, STUDY
from wardstar.document import MAX_BYTES, load_document, parse_json, parse_yaml, validate_document
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.errors import InvalidInputError
from wardstar.spec.analysis import Analysis, Study
from wardstar.spec.loading import read_analysis

PRIVACY = "privacy: {epsilon: 1.0, delta: 1.0e-6}"
WHERE = "where:\n  sex: female\n  age: {above: 40}"
TEXT = f"""\
# Größe
method: mean
{WHERE}
variables:
  age: {{range: [40, 100]}}
  sex: {{levels: [female, male]}}
params: {{column: age}}
{PRIVACY}
"""


@pytest.fixture
def analysis_reader(tmp_path):
    def write_and_read(content, name="analysis.yaml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_analysis(tmp_path / name)

    return write_and_read


def test_the_examples_are_valid():
    assert ValidatedAnalysis.validate_analysis(
        read_analysis(REPOSITORY_ROOT / "examples/mean_age.yaml")
    ).input_columns == ["age"]


EQUIVALENT_ENCODINGS = {
    "with a byte-order mark": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "Windows line ends": TEXT.replace("\n", "\r\n"),
    "no last line end": TEXT.rstrip(),
    "document marks": f"---\n{TEXT}...\n",
    "tabs after colons and at line ends": TEXT.replace(": ", ":\t").replace("\n", "\t\n"),
    "capitals in names": TEXT.replace("  age", "  Age").replace("mean", "Mean"),
    "other spellings of numbers": TEXT.replace("1.0e-6", "1e-6").replace("1.0", '"1"').replace("100", "1E+2"),
    "empty fields": TEXT + "dataset:\nsites: null\npurpose: ~\n",
    "an alias": TEXT.replace("above: 40", "above: &least 40").replace("[40", "[*least "),
    "JSON indented with tabs": json.dumps(yaml.safe_load(TEXT), indent="\t"),
    "lists in lines": yaml.safe_dump(yaml.safe_load(TEXT)),
}


@pytest.mark.parametrize("name", EQUIVALENT_ENCODINGS)
def test_equivalent_encodings_parse_to_the_same_analysis(analysis_reader, name):
    analysis = analysis_reader(EQUIVALENT_ENCODINGS[name])
    assert analysis == analysis_reader(TEXT)
    assert (analysis.privacy.epsilon, analysis.privacy.delta, analysis.variables["age"].range) == (1, 1e-6, (40, 100))


def test_levels_are_parsed_as_literal_strings(analysis_reader):
    levels = (
        analysis_reader(TEXT.replace("[female, male]", "[female, no, 007, 1.10, 12:30, 2024-01-01]"))
        .variables["sex"]
        .levels
    )
    assert levels == ("female", "no", "007", "1.10", "12:30", "2024-01-01")


def test_value_resembling_a_comparison_can_be_matched_literally(analysis_reader):
    where = analysis_reader(TEXT.replace("sex: female", "income: {equals: '>50K'}\n  city: ['Lyon, FR']")).where
    assert (where["income"].equals, where["city"].one_of) == (">50K", ("Lyon, FR",))


INVALID_EDITS = [
    (PRIVACY, "", "privacy", "privacy: exact"),
    (PRIVACY, "privacy: 1.0", "privacy", "{epsilon: 1.0"),
    *[("1.0,", f"{invalid},", "privacy.epsilon", "above 0") for invalid in ("0", "-1", ".nan", "NaN", "inf", "true")],
    (", delta: 1.0e-6", "", "privacy.delta", "add `delta: 1.0e-6`"),
    *[("1.0e-6", invalid, "privacy.delta", "such as 1.0e-6") for invalid in ("0", "0.5", "10^-6")],
    ("epsilon: 1.0", "epsilon:1.0", "privacy.epsilon:1.0", "space after the colon"),
    ("epsilon", "epsilom", "privacy.epsilom", "did you mean `epsilon`"),
    ("method:", "metod:", "metod", "did you mean `method`"),
    ("method: mean", "method: maen", "method", "mean"),
    ("method: mean", "", "method", "wardstar methods"),
    ("column:", "colum:", "params.colum", "did you mean `column`"),
    ("params: {column: age}", "", "params.column", "numeric column"),
    ("[40, 100]", "[100, 40]", "variables.age", "[low, high]"),
    *[
        ("[40, 100]", invalid, "variables.age.range", "[low, high]")
        for invalid in ("40-100", "[40]", "[0,5, 9]", "[0, inf]")
    ],
    ("{range: [40, 100]}", "[40, 100]", "variables.age", "range: [low, high]"),
    ("  age: {range: [40, 100]}\n", "", "variables.age", "age: {range: [low, high]}"),
    ("{range: [40, 100]}", "\n    range: [40, 100]\n    missing: 0, 999", "variables.age.missing", "brackets"),
    (WHERE, "where: age > 40 AND sex = 'female'", "where", "never SQL"),
    *[("{above: 40}", invalid, "where.age", "{above: 40}") for invalid in ("'> 40'", "<40", ">4")],
    ("{above: 40}", "40-60", "where.age", "at_least"),
    ("{above: 40}", "{above: 60, below: 40}", "where.age", "swapped"),
    ("{above: 40}", "{at_least: 40, below: 40}", "where.age", "swapped"),
    ("{above: 40}", "{gt: 40}", "where.age.gt", "above"),
    ("sex: female", "sex: female, male", "where.sex", "[a, b]"),
    ("sex: female", "sex: []", "where.sex", "empty"),
    ("sex: female", "sex: {above: 1}", "where.sex", "one_of"),
    ("sex: female", "sex: woman", "where.sex", "female, male"),
    ("sex: female", "sex: female\n  SEX: male", "where", "twice"),
    (PRIVACY, f"{PRIVACY}\nprivacy: exact", "privacy", "twice"),
    (PRIVACY, f"{PRIVACY}\nsites: berlin, lyon", "sites", "brackets"),
    (PRIVACY, f"{PRIVACY}\nsites: [new york]", "sites.0", "letters"),
    (PRIVACY, f"{PRIVACY}\nsites: []", "sites", "empty"),
]


@pytest.mark.parametrize(
    ("original", "replacement", "field", "hint"),
    INVALID_EDITS,
    ids=[f"{edit[2]}={edit[1][-20:]}" for edit in INVALID_EDITS],
)
def test_validation_error_names_the_field_and_gives_a_hint(analysis_reader, original, replacement, field, hint):
    assert original in TEXT
    with pytest.raises(InvalidInputError) as raised:
        ValidatedAnalysis.validate_analysis(analysis_reader(TEXT.replace(original, replacement)))
    ((field_path, message),) = raised.value.fields
    assert field_path == field and hint in message and len(message) < 160
    assert f"{field}: {message}" in str(raised.value)


_ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 25))
UNREADABLE = {
    "empty": ("", "empty.*`method`"),
    "only a comment": ("# soon\n", "empty"),
    "indented with a tab": (TEXT.replace("  sex", "\tsex"), "line 4.*no tabs"),
    "an open bracket": (TEXT.replace("100]", "100"), "line 7.*close every bracket"),
    "not equal": (TEXT.replace("sex: female", "sex: != female"), "line 4.*starts with `!`"),
    "a Python object": ("method: !!python/name:os.getcwd", "line 1.*starts with `!`"),
    "Windows-1252": (TEXT.encode("cp1252"), "UTF-8"),
    "a list": ("- method: mean", "name: value"),
    "too large": ("#" * (MAX_BYTES + 1), "larger than 1 MiB"),
    "too deep": ("[" * 33 + "]" * 33, "nested more than 32"),
    "far too deep": ("[" * 500_000, "nest"),
    "too many values": ("[" + "1," * 100_001 + "]", "more than 100,000 values"),
    "aliases for millions of values": (_ALIAS_BOMB, "more than 100,000 values"),
    "aliases for gigabytes of text": (f"[&a {'x' * 500_000}{', *a' * 9000}]", "fewer aliases"),
    "an alias within itself": ("&a [*a]", "recursive"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_parse_error_names_the_file_and_the_cause(analysis_reader, name):
    content, cause = UNREADABLE[name]
    with pytest.raises(InvalidInputError, match=rf"analysis\.yaml.*{cause}"):
        analysis_reader(content)


def test_missing_file_error_names_the_path(tmp_path):
    with pytest.raises(InvalidInputError, match=r"absent\.yaml.*check the path"):
        read_analysis(tmp_path / "absent.yaml")


@pytest.mark.parametrize(
    "invalid", [True, float("nan"), float("inf"), 10**400, [1], "one"], ids=lambda invalid: str(invalid)[:5]
)
def test_epsilon_in_json_is_a_finite_number(invalid):
    body = json.dumps({"method": "count", "privacy": {"epsilon": invalid, "delta": 1e-6}}).encode()
    with pytest.raises(InvalidInputError, match=r"privacy\.epsilon: must be a number above 0"):
        validate_document(Analysis, parse_json(body))


@pytest.mark.parametrize(
    ("body", "cause"),
    [(b'{"a": 1, "a": 2}', "^a: is given twice"), (b'"\\ud800"', "not valid JSON"), (b"[" * 100_000, "nested")],
    ids=["twice", "half a character", "deep"],
)
def test_invalid_json_is_rejected(body, cause):
    with pytest.raises(InvalidInputError, match=cause):
        parse_json(body)


def test_json_and_yaml_agree():
    with_booleans = {
        "method": "count",
        "where": {"a": True, "b": [False]},
        "variables": {"a": {"levels": [False, True]}},
    }
    for document in (*ANALYSES[:2], with_booleans):
        text = json.dumps(document).encode()
        from_json, from_yaml = (validate_document(Analysis, parse(text)) for parse in (parse_json, parse_yaml))
        assert from_json == from_yaml == Analysis.model_validate_json(from_json.model_dump_json())


def test_python_params_are_normalized_to_json():
    analysis = read_analysis({"method": "count", "params": {"rounds": np.int64(2), "at": np.array([0.25, 0.5])}})
    assert json.loads(analysis.model_dump_json())["params"] == analysis.params == {"rounds": 2, "at": [0.25, 0.5]}
    for invalid in (float("nan"), [np.float32("inf")], object()):
        with pytest.raises(InvalidInputError, match="params: use only finite numbers"):
            read_analysis({"method": "count", "params": {"rate": invalid}})


def test_script_is_read_as_utf8_with_optional_bom(analysis_reader):
    assert analysis_reader("print('é')\r\n".encode("utf-8-sig"), "SCRIPT.PY").params == {"script": "print('é')\r\n"}
    with pytest.raises(InvalidInputError, match="save it as UTF-8"):
        analysis_reader("print('é')".encode("cp1252"), "script.py")


@pytest.mark.parametrize(
    ("change", "field", "hint"),
    [
        ({"expires": "31.12.2090"}, "expires", "2030-12-31"),
        ({"expires": "9999-12-31"}, "expires", "2030-12-31"),
        ({"ethics": None}, "ethics", "ethics approval"),
        ({"columns": "age, sex"}, "columns", "brackets"),
        ({"columns": ["ß" * 200]}, "columns.0", "200 characters"),
        ({"privacy": {"epsilon": 1}}, "privacy.delta", "1.0e-6"),
    ],
)
def test_study_validation_error_names_the_field_and_gives_a_hint(tmp_path, change, field, hint):
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(STUDY | change))
    with pytest.raises(InvalidInputError) as raised:
        load_document(Study, tmp_path / "study.yaml")
    ((field_path, message),) = raised.value.fields
    assert field_path == field and hint in message
