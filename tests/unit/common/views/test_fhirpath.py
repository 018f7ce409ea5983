"""FHIRPath cases beyond the conformance suite, checked against the specification and against fhirpathpy."""

import random
from decimal import Decimal

import fhirpathpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wardstar.errors import InvalidInputError
from wardstar.views import compile_view

RESOURCE = {
    "resourceType": "Observation",
    "id": "o",
    "status": "final",
    "_status": {"extension": [{"url": "u", "valueCode": "x"}]},
    "issued": "2020-03-01T00:30:00+01:00",
    "effectivePeriod": {"start": "2020-02", "end": "2020-02"},
    "valueQuantity": {"value": Decimal("1.50")},
    "note": [{"given": ["a", None, "b"], "_given": [None, {"extension": [{"url": "u", "valueInteger": 3}]}, None]}],
    "component": [{"valueAge": {"value": 7}}, {"valueString": ""}, {"valueBoolean": False}, {"valueInteger": 0}],
    "contained": [{"resourceType": "Patient", "id": "p"}, {"resourceType": "Device", "id": "d"}],
}


def compile_path(path):
    column = {"name": "c", "path": path, "collection": True}
    return compile_view({"resource": "Observation", "select": [{"column": [column]}]})


def evaluate_path(path, resource=RESOURCE):
    return compile_path(path).rows(resource)[0][0]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("Observation.status", ["final"]),
        ("Patient.status", []),
        ("`status` /* one */ // two", ["final"]),
        ("text.div.empty()", [True]),
        (r"'a\'\n\u00e9\ud83d\ude00'", ["a'\né😀"]),
        ("1 + 2 * 3 - -4", [11]),
        ("0.1 + 0.2 = 0.3", [True]),
        ("(1 / 0) | (1 div 0) | (1 mod 0)", []),
        ("(-7 div 2) | (-7 mod 2) | (4 / 2)", [-3, -1, 2.0]),
        ("1 | 1.0 | true | 'a' | 'a'", [1, True, "a"]),
        ("1 = true", [False]),
        ("absent != 1", []),
        ("('a' + {}) | ('b' & {})", ["b"]),
        ("({} and false).combine({} or true).combine({} and true).combine(false or {})", [False, True]),
        ("(false implies {}).combine({} implies true).combine({} implies false)", [True, True]),
        ("note.given", ["a", "b"]),
        ("note.given[-1] | note.given[2]", []),
        ("note.given = ('a' | 'b')", [True]),
        ("note.given = 'a'", [False]),
        ("note.given.extension('u').value", [3]),
        ("status.extension('u').value.ofType(code)", ["x"]),
        ("status.extension.url", ["u"]),
        ("value.value", [Decimal("1.50")]),
        ("value.value = 1.5", [True]),
        ("component.value.count()", [4]),
        ("component.value.ofType(Quantity).value", [7]),
        ("component.select(value.ofType(string) | value.ofType(boolean) | value.ofType(integer))", ["", False, 0]),
        ("(value is Quantity).combine(value is string).combine(absent is string)", [True, False]),
        ("(value as FHIR.Quantity).value > 1", [True]),
        ("contained.ofType(Device).id", ["d"]),
        ("component.where(value.ofType(integer) = 0).select(%resource.id)", ["o"]),
        ("issued = @2020-02-29T23:30:00.000Z", [True]),
        ("issued < '2020-02-29T23:45:00Z'", [True]),
        ("issued > @2020-02", [True]),
        ("(issued > @2020) | (issued = @2020-03)", []),
        ("@T08:00 < @T09:30:00", [True]),
        ("'2020' != '2020-01'", [True]),
        ("value.value.lowBoundary() | value.value.highBoundary()", [1.495, 1.505]),
        ("(-1.5).lowBoundary() | 1.highBoundary()", [-1.55, 1.5]),
        ("effective.ofType(Period).highBoundary()", ["2020-02-29T23:59:59.999-12:00"]),
        ("issued.lowBoundary()", ["2020-03-01T00:30:00.000+01:00"]),
        ("@1970.highBoundary()", ["1970-12-31"]),
        ("iif(status = 'final', 1, note.given + 1)", [1]),
        ("%loinc.substring(7, 5).upper()", ["LOINC"]),
    ],
)
def test_expression_gives_expected_values(path, expected):
    assert repr(evaluate_path(path)) == repr(expected)


@pytest.mark.parametrize(
    ("reference", "key"),
    [
        ("Patient/a.1", ["a.1"]),
        ("Patient/a.1/_history/2", ["a.1"]),
        ("https://example.org/Fhir/Patient/a.1", ["a.1"]),
        ("https://example.org/fhir/Patient/a.1/_history/2", ["a.1"]),
        ("urn:uuid:a.1", ["a.1"]),
        ("Group/a.1", []),
        ("#a.1", []),
        ("Patient?identifier=https://example.org/Patient/a.1", []),
    ],
)
def test_reference_keys(reference, key):
    assert evaluate_path("subject.getReferenceKey(Patient)", RESOURCE | {"subject": {"reference": reference}}) == key


def test_urn_reference_uses_declared_type():
    resource = RESOURCE | {"subject": {"reference": "urn:uuid:o", "type": "Group"}}
    assert evaluate_path("subject.getReferenceKey(Patient)", resource) == []
    assert evaluate_path("subject.getReferenceKey() = getResourceKey()", resource) == [True]


@given(st.text() | st.sampled_from(["'); raise SystemExit #", "{0}", "v1", '"""', "\\"]))
def test_literals_are_never_executed_as_code(text):
    escaped = text.replace("\\", "\\\\").replace("'", "\\'").replace("`", "\\`")
    assert evaluate_path(f"'{escaped}'") == [text]
    assert evaluate_path(f"note.`{escaped}`", RESOURCE | {"note": {text: "found"}}) == ["found"]


def generate_expression(rng, kind, depth):
    """Return a random expression of `kind`: at most one number, string or boolean, or a collection of strings."""
    leaves = {
        "number": ["0", "2", "7", "1.5", "rank", "absent"],
        "text": ["'a'", "'b'", "'ab'", "status", "absent"],
        "truth": ["true", "false", "{}", "active"],
        "many": ["note.given", "note.family", "absent", "note[1].given"],
    }
    forms = {
        "number": ["(N + N)", "(N - N)", "(N * N)", "M.count()", "iif(B, N, N)"],
        "text": ["M.first()", "M.last()", "M[1]", "(T & T)"],
        "truth": [
            *(f"(B {operator} B)" for operator in ("and", "or", "xor", "implies")),
            *(f"({side} {sign} {side})" for sign in ("=", "!=", "<", "<=", ">", ">=") for side in "NT"),
            *("B.not()", "M.exists()", "M.empty()", "(T in M)", "M.exists($this = 'a')", "M.all($this != 'b')"),
        ],
        "many": ["M.where($this != 'a')", "M.tail()", "M.combine(%resource.note.given)", "M.take(2)", "M.skip(1)"],
    }
    if depth == 0:
        leaf = rng.choice(leaves[kind])
        return f"%resource.{leaf}" if leaf[0].isalpha() and leaf not in ("true", "false") else leaf
    kinds = {"N": "number", "T": "text", "B": "truth", "M": "many"}
    form = rng.choice(forms[kind])
    return "".join(
        generate_expression(rng, kinds[character], rng.randrange(depth)) if character in kinds else character
        for character in form
    )


def test_agrees_with_fhirpathpy():
    rng = random.Random(4)
    for _ in range(300):
        notes = [{"given": rng.choices("abc", k=rng.randint(1, 3)), "family": "b"} for _ in range(rng.randint(1, 3))]
        resource = {"resourceType": "Observation", "status": "a", "rank": 2, "active": False, "note": notes}
        path = generate_expression(rng, rng.choice(["number", "text", "truth", "truth", "many"]), 3)
        assert evaluate_path(path, resource) == fhirpathpy.evaluate(resource, path, {"resource": resource}), path


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text("20-T:", max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["start", "reference"]), inner),
    max_leaves=5,
)
PATHS = [
    "a + b",
    "a / b",
    "a < b",
    "a = b",
    "a | b",
    "a in b",
    "a & b",
    "a.lowBoundary()",
    "a[b]",
    "a.getReferenceKey()",
]


@given(JSON_VALUES, JSON_VALUES, st.sampled_from(PATHS))
def test_any_data_gives_values_or_an_error_with_field_path(a, b, path):
    try:
        assert None not in evaluate_path(path, RESOURCE | {"a": a, "b": b})
    except InvalidInputError as error:
        assert str(error).startswith("select.0.column.0 (c): ")
