import pytest

from support.cohort_factories import build_analysis
from wardstar import simulate
from wardstar.api.catalogue import Dictionary
from wardstar.simulation.dummy_events import generate_dummy_dataset

DEFINITIONS = """
    method: cox
    patient: id
    params: {time: years, event: stroke, formula: age + bmi + sex + smoking + sugar + drug}
    events:
      hypertension: {table: condition, snomed: 38341003, icd10: I10-I15}
      stroke: {table: condition, icd10: [I63, I64], where: {ward: [a, b]}}
      bmi: {table: observation, loinc: 39156-5, unit: kg/m2}
      smoking: {table: observation, codes: smoke}
      sugar: {table: labs, loinc: 4548-4, unit: "%%", value: {at_least: 6.5}, columns: {date: taken, status: state}}
      drug: {table: drugs, atc: C09, rxnorm: 314076}
    cohort:
      %s
      washout: 1 year
      include: {adults: {age: {at_least: 18}}}
    derive:
      age: {age_at: index}
      bmi: {last: bmi, within: [1 year before, index]}
      smoking: {last: smoking, within: any time before}
      sugar: {any: sugar, within: 6 months before}
      drug: {any: drug, within: any time before}
      years: {time_to: stroke, until: [last record, 10 years], unit: years}
      stroke: {event_of: years}
    variables:
      age: {range: [18, 100]}
      bmi: {range: [12, 60]}
      years: {range: [0, 10]}
      sex: {levels: [f, m]}
      smoking: {levels: [never, ever]}"""


@pytest.mark.parametrize(
    "index",
    [
        "index: {first: hypertension}\n      between: [1995-01-01, 1999-12-31]",
        "index: {date: 2024-01-01}",
        "index: {date: admitted}",
    ],
)
def test_cohort_can_be_simulated_on_dummy_tables(index):
    cohort_analysis = build_analysis(DEFINITIONS % index)
    dictionary = Dictionary.model_validate({"variables": {"sex": {"levels": ["f", "m"]}}})
    outcome = simulate(cohort_analysis, [generate_dummy_dataset(dictionary, cohort_analysis, 2000, "id", [1])])
    assert len(outcome.result["coefficients"]) == 6
    assert all(
        abs(coefficient["estimate"]) < 4 * coefficient["std_error"] < 4
        for coefficient in outcome.result["coefficients"].values()
    )
    assert not [warning for warning in outcome.warnings if "no record matches" in warning or "converted" in warning]
