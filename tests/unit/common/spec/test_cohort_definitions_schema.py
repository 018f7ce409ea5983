import pytest

from support import requirements
from support.cohort_factories import build_analysis
from wardstar.api.catalogue import Dictionary, add_published_variables
from wardstar.document import validate_document
from wardstar.engine.validation import ValidatedAnalysis, inherit_study_definitions, validate_within_study
from wardstar.errors import InvalidInputError
from wardstar.spec.analysis import Analysis, Study, Variable
from wardstar.spec.cohorts.descriptions import describe_definitions
from wardstar.spec.loading import read_analysis

EXAMPLE = requirements.REPOSITORY_ROOT / "examples/cohort_hypertension.yaml"
EXAMPLE_TEXT = EXAMPLE.read_text()


def test_definitions_round_trip_through_json():
    requested = read_analysis(EXAMPLE)
    assert Analysis.model_validate_json(requested.model_dump_json()) == requested == read_analysis(requested)
    assert requested.variables["died"].levels == ("0", "1")
    assert (requested.tables_read, ValidatedAnalysis.validate_analysis(requested).columns_read) == (
        ["condition", "observation", "encounter"],
        ["birth_date", "death_date"],
    )


def test_definitions_have_readable_descriptions():
    assert list(describe_definitions(read_analysis(EXAMPLE)).values()) == [
        "condition records with SNOMED CT 38341003, 59621000 or ICD-10 starting with I10-I15",
        "observation records with LOINC 39156-5; values in kg/m2",
        "has hypertension (the first is the index); adults (age at least 18)",
        "age in whole years on the index day",
        "the last value of body mass index from 1 year before the index to the index day",
        "years from the index to death, censored at the last record (encounter)",
        "1 if years ended in its event, 0 if it was censored",
    ]


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("first: hypertension", "first: hypertenson", "cohort.index: .* did you mean `hypertension`"),
        ("39156-5", "39156", "loinc: `39156` is not a valid LOINC code"),
        ("38341003", "3.8341E+7", "snomed: .* is not a valid SNOMED"),
        ("I10-I15", "I15-I10", "ends before it starts"),
        ("I10-I15", "", "icd10: has no codes"),
        ("icd10:", "icd-10:", "did you mean `icd10`"),
        (", within: [1 year before, index]", "", "bmi.within: is missing"),
        ("[1 year before, index]", "365", "bmi.within: write `1 year before`"),
        ("[1 year before, index]", "[index, 1 year before]", "ends before it starts"),
        ("[1 year before, index]", "1 year before, unit: kg", "bmi.unit"),
        (", unit: kg/m2", "", "body mass index.unit: is missing"),
        (", until: last record", "", "years.until: say what ends follow-up"),
        ("last record", "last visit", "years.until: `last visit` is not under `events`"),
        ("event_of: years", "event_of: bmi", "derived with `time_to`"),
        ("  index: {first: hypertension}\n", "", "needs an index"),
        ("  include:", "  washout: 365\n  include:", "washout: write a length of time with its unit"),
        ("{age: {at_least: 18}}", "age >= 18", "include.adults: may be a comparison"),
        ("{age_at: index}", "{formula: age + 1}", "is computed from itself"),
        ("{age_at: index}", "{age_at: index, cut: bmi}", "give exactly one of"),
        ("{age_at: index}", "{cut: bmi, at: [30, 25]}", "age.at: list the lowest"),
        ("{age_at: index}", "{formula: __import__('os').getpid()}", "cannot be read"),
        ("{age_at: index}", "{formula: " + "-" * 900 + "bmi}", "cannot be read"),
        ("  years: {range", "  died: {levels: [no, yes]}\n  years: {range", "its definition gives 0, 1"),
    ],
)
def test_invalid_definition_reports_field_path_and_hint(original, replacement, message):
    assert original in EXAMPLE_TEXT
    with pytest.raises(InvalidInputError, match=message):
        ValidatedAnalysis.validate_analysis(build_analysis(EXAMPLE_TEXT.replace(original, replacement)))


def test_documentation_example_is_valid():
    ValidatedAnalysis.validate_analysis(
        build_analysis(
            (requirements.REPOSITORY_ROOT / "docs/cohorts.md").read_text().split("```")[1].removeprefix("yaml")
        )
    )


def build_study(**fields):
    return validate_document(
        Study, {"purpose": "p", "ethics": "e", "expires": "2099-01-01", "privacy": "exact"} | fields
    )


def test_study_must_cover_columns_and_tables_read():
    validated = ValidatedAnalysis.validate_analysis(build_analysis(EXAMPLE_TEXT, privacy="exact"))
    tables = ["Condition", "observation", "encounter"]
    validate_within_study(build_study(columns=["birth_date", "death_date"], tables=tables), validated)
    with pytest.raises(InvalidInputError, match="`birth_date` is not among its columns"):
        validate_within_study(build_study(columns=["bmi", "death_date"], tables=tables), validated)
    with pytest.raises(InvalidInputError, match="`encounter` is not among its tables"):
        validate_within_study(build_study(columns=["birth_date", "death_date"], tables=tables[:2]), validated)


def test_analysis_inherits_study_definitions():
    requested = build_analysis(EXAMPLE_TEXT, privacy="exact")
    defining_study = build_study(columns=[], **requested.model_dump(include={"events", "cohort", "derive"}))
    without_definitions = build_analysis(EXAMPLE_TEXT, privacy="exact", events={}, cohort=None, derive={})
    assert inherit_study_definitions(without_definitions, defining_study) == requested
    validate_within_study(defining_study, ValidatedAnalysis.validate_analysis(requested))
    assert requested.is_subset_of(defining_study)
    for original, replacement in [("18}}", "19}}"), ("1 year", "2 years"), ("39156-5", "29463-7")]:
        assert not build_analysis(EXAMPLE_TEXT.replace(original, replacement)).is_subset_of(defining_study)


def test_consistent_dictionaries_supply_undeclared_variables():
    def build_dictionary(low, **fields):
        return Dictionary(variables={"age": {"range": [low, 90], **fields}, "sex": {"levels": ["f", "m"]}})

    requested = build_analysis("method: mean\nparams: {column: age}")
    completed = add_published_variables(requested, {"a": build_dictionary(18), "b": build_dictionary(0)})
    assert completed.variables == {"age": Variable(range=(0, 90))}
    for other in (None, build_dictionary(0, missing=[0])):
        assert add_published_variables(requested, {"a": build_dictionary(18), "b": other}) == requested


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("method: glm\nparams: {family: gaussian, formula: y ~ a + b}", {"y", "a", "b"}),
        ("method: synthesize\nvariables: {a: {range: [0, 1]}}", {"a"}),
    ],
)
def test_only_the_published_variables_that_the_method_needs_are_added(text, expected):
    dictionary = Dictionary(variables={name: {"range": [0, 9]} for name in ("y", "a", "b", "unused")})
    requested = build_analysis(text, privacy={"epsilon": 1, "delta": 1e-6})
    assert add_published_variables(requested, {"site": dictionary}).variables.keys() == expected
