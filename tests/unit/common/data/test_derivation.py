from datetime import date

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.cohort_factories import build_analysis, derive_column_lists, run_derivation
from wardstar.data.duckdb import open_temporary_database
from wardstar.data.findings import get_counts_by_label
from wardstar.errors import SiteRefusedError
from wardstar.spec.cohorts.units import find_conversion

SINGLE_PATIENT = "id\na"
LABS = "events: {lab: {table: labs, unit: as recorded}}\ncohort: {index: {date: 2020-06-01}}\n"


def test_summaries_use_only_records_in_their_window():
    labs = """id,date,value
        a,2019-06-01,1
        a,2019-06-02,2
        a,2020-05-31T23:59:00-05:00,7
        a,2020-05-31T23:00:00+02:00,3
        a,2020-05-31T23:59:30-05:00,
        a,2020-06-01,10
        a,2020-06-02,20
        a,,50
        b,2021-01-01,5"""
    operations = ("first", "last", "mean", "lowest", "highest", "count", "any", "first_date", "last_date")
    text = "".join(f"  {operation}: {{{operation}: lab, within: 1 year before}}\n" for operation in operations)
    windows = ["index", "1 day after", "any time before", "any time after", "any time", "[1 day before, index]"]
    text += "".join(f"  n{index}: {{count: lab, within: {within}}}\n" for index, within in enumerate(windows))
    columns = derive_column_lists(f"{LABS}derive:\n{text}", patient="id\na\nb", labs=labs)
    assert [columns[operation][0] for operation in operations] == [
        2,
        7,
        4,
        2,
        7,
        4,
        1,
        date(2019, 6, 2),
        date(2020, 5, 31),
    ]
    assert [columns[operation][1] for operation in operations] == [None] * 5 + [0, 0, None, None]
    assert [columns[f"n{index}"][0] for index in range(6)] == [1, 1, 5, 1, 8, 4]


@pytest.mark.parametrize("values", ["132", "321", "213"])
def test_ties_do_not_depend_on_the_order_of_the_source(values):
    labs = "id,date,value\n" + "\n".join(f"a,2020-01-01,{value}" for value in values)
    text = LABS + "derive: {x: {first: lab, within: any time}, y: {last: lab, within: any time}}"
    columns = derive_column_lists(text, patient=SINGLE_PATIENT, labs=labs)
    assert columns["x"] + columns["y"] == [1, 3]


@pytest.mark.parametrize(
    ("codes", "matching", "others"),
    [
        (
            "icd10: [E11, I20-I25, C50.9]",
            "http://hl7.org/fhir/sid/icd-10-cm,E11.9 http://fhir.de/CodeSystem/bfarm/icd-10-gm,I25.11 ICD-10,c5091 "
            "urn:oid:2.16.840.1.113883.6.90,E119",
            "icd10,E10.9 icd10,I26 icd10,C50 http://hl7.org/fhir/sid/icd-9-cm,E11 icd-10-pcs,E11 ,E11",
        ),
        ("atc: C09*", "http://www.whocc.no/atc,C09AA05 http://fhir.de/CodeSystem/bfarm/atc,c09", "atc,C07 icd10,C09"),
        ("snomed: 38341003, rxnorm: 314076", "SNOMED-CT,38341003.0 rxnorm,314076", "snomed,314076 sct,383410031"),
        ("codes: [Nº1, \uff21\uff22]", "local,Nº1 local,\uff21\uff22 local,ab", "local,N1"),
        ("icd10: E11", "icd10,\uff25\uff11\uff11", "icd10,\uff25\uff11\uff12"),
        ("loinc: 2345-7", "http://loinc.org,2345-7", "loinc,12345-7"),
        ("""codes: ["x'); DROP TABLE people; --", Lab1]""", "local,LAB1 ,lab1", "local,lab10 local,x"),
    ],
)
def test_code_sets_match_by_system_and_code(codes, matching, others):
    rows = [*matching.split(), *others.split()]
    table = "id,date,system,code\n" + "\n".join(f"{id},2020,{row}" for id, row in enumerate(rows))
    text = f"events: {{e: {{table: t, {codes}}}}}\nderive: {{x: {{any: e}}}}"
    columns = derive_column_lists(text, patient="id\n" + "\n".join(map(str, range(len(rows)))), t=table)
    assert columns["x"] == [1] * len(matching.split()) + [0] * len(others.split())


@pytest.mark.parametrize(
    ("value", "source_unit", "target_unit", "loinc", "expected"),
    [
        (1, "g/L", "mg/dl", "", 100),
        (154, "[lb_av]", "kg", "", 69.853),
        (1, "g/cm2", "kg/m²", "", 10),
        (98.6, "[degF]", "°C", "", 37),
        (16, "kPa", "mmHg", "", 120.01),
        (5, "10*3/uL", "10^9/L", "", 5),
        (60, "{beats}/min", "/s", "", 1),
        (1, "ukat/L", "U/L", "", 60),
        (5.55, "mmol/L", "mg/dL", "2345-7", 99.99),
        (1, "mg/dL", "µmol/l", "2160-0", 88.4),
        (48, "mmol/mol", "%", "4548-4", 6.543),
        (48, "mmol/mol", "%", "", None),
        (5.55, "mmol/L", "mg/dL", "", None),
        (5.55, "mmol/L", "mg/dL", "2345-7 2093-3", None),
        (1, "meq/L", "mmol/L", "", None),
        (1, "{score}", "{tablets}", "", None),
        (1, "", "kg", "", None),
        (1, "MG", "g", "", None),
    ],
)
def test_unit_conversion(value, source_unit, target_unit, loinc, expected):
    coefficients = find_conversion(source_unit, target_unit, loinc.split())
    assert (coefficients and value * coefficients[0] + coefficients[1]) == (
        expected and pytest.approx(expected, rel=1e-4)
    )


def test_unconvertible_values_are_missing_and_counted():
    rows = ["1.1,g/L", "2,mmol/L", "3,drops", "4,spoons", "<5,mg/dL", "high,mg/dL", "1e200,mg/dL"]
    labs = "id,date,value,unit\n" + "\n".join(f"{id},2020,{row}" for id, row in enumerate([*rows, "1,g/L"]))
    text = "events: {e: {table: labs, unit: mg/dL, molar_mass: 100, factors: {drops: 2}%s}}\nderive: {x: {last: e}}"
    tables = {"patient": "id\n" + "\n".join("0123456"), "labs": labs}
    assert derive_column_lists(text % "", **tables)["x"] == [110, 20, 6, None, None, None, None]
    assert derive_column_lists(text % ", comparators: bound, value: {below: 10}", **tables)["x"][:5] == [
        None,
        None,
        6,
        None,
        5,
    ]
    assert get_counts_by_label(run_derivation(text % "", **tables).warnings) == {
        "e: records of no known patient": 1,
        "e: records with no readable number": 2,
        "e: values such as <5, read as missing": 1,
        "e: values in 'spoons' that cannot be converted, read as missing": 1,
    }


def test_float_formatted_id_joins_to_its_patient():
    text, visits = "events: {v: {table: visits}}\nderive: {n: {count: v}}", "id,date\n7.0,2020\n7,2020\n8,2020\n,2020"
    assert derive_column_lists(text, patient="id\n7\n8.0\n07\n70", visits=visits)["n"] == [2, 1, 0, 0]


def test_out_of_memory_is_refused_and_leaves_no_files(tmp_path):
    with (
        pytest.raises(SiteRefusedError, match="exceed 8 MiB of memory"),
        open_temporary_database(8, tmp_path) as database,
    ):
        database.execute("SELECT list(range) FROM range(5000000)").fetchall()
    assert not any(tmp_path.iterdir())


def test_exit_step_is_the_first_failed_cohort_step():
    text = """
        events: {drug: {table: drugs}, stroke: {table: strokes}}
        cohort:
          index: {first: drug}
          between: [2020-01-01, 2020-12-31]
          washout: 6 months
          include: {age: {at_least: 18}}
          exclude: {earlier stroke: {any: stroke, within: any time before}}
        derive: {age: {age_at: index}}"""
    patient = "id,birth_date\n" + "\n".join(f"{id},2002-03-0{2 if id == 'young' else 1}" for id in PATIENT_IDS)
    drugs = "id,date,status\nnone,2021-01-01,\nnone,2020-03-01,not-done\nuser,2019-12-01,\nstays,2019-01-01,\n"
    drugs += "\n".join(f"{id},2020-03-01,active" for id in PATIENT_IDS[1:])
    visits = "id,date\n" + "\n".join(f"{id},2019-{'09-01' if id == 'new' else '08-31'}" for id in PATIENT_IDS)
    strokes = "id,date\nstroke,2020-02-29\nstays,2020-03-01"
    columns = derive_column_lists(text, patient=patient, drugs=drugs, encounter=visits, strokes=strokes)
    assert columns["exit_step"] == [0, 1, 1, 2, 3, 4]
    assert columns["index_date"] == [None, *[date(2020, 3, 1)] * 5]


PATIENT_IDS = ["none", "new", "user", "young", "stroke", "stays"]


def test_time_to_event_distinguishes_events_from_censoring():
    text = """
        events: {stroke: {table: events, codes: s}, moved: {table: events, codes: m}}
        cohort: {index: {date: start}}
        derive:
          time: {time_to: stroke, until: [moved, last record, 100 days, 2020-12-31]}
          event: {event_of: time}
          weeks: {time_to: death, until: last record, unit: weeks}
          died: {event_of: weeks}"""
    cases = {
        "stroke,2020-01-01,,": (10, 1),
        "died,2020-01-01,2020-01-08,true": (7, 0),
        "both,2020-01-01,2020-01-11,true": (10, 1),
        "moved,2020-01-01,,": (4, 0),
        "lost,2020-01-01,,": (31, 0),
        "long,2020-01-01,,": (100, 0),
        "late,2020-12-01,,": (30, 0),
        "unseen,2020-01-01,,": (0, 0),
        "undated,2020-01-01,,true": (None, None),
        "before,2020-01-01,2019-01-01,true": (None, None),
        "noindex,,,": (None, None),
    }
    events = "id,date,code\nstroke,2020-01-01,s\nmoved,2020-01-05,m\n"
    events += "\n".join(f"{id},2020-01-11,s" for id in ("stroke", "both", "moved"))
    visits = "id,date\nlost,2020-02-01\n" + "\n".join(f"{id},2022-01-01" for id in ("died", "long", "late"))
    columns = derive_column_lists(
        text, patient="id,start,death_date,deceased\n" + "\n".join(cases), events=events, encounter=visits
    )
    assert list(zip(columns["time"], columns["event"], strict=True)) == list(cases.values())
    assert (columns["weeks"][1], columns["died"][:5]) == (1, [0, 1, 1, 0, 0])


def test_missing_code_in_death_date_is_not_a_death():
    text = """
        variables: {death_date: {range: [1900-01-01, 2030-01-01], missing: [9999-12-31, alive]}}
        cohort: {index: {date: 2020-01-01}}
        derive: {time: {time_to: death, until: 100 days}}"""
    patient = "id,death_date\na,9999-12-31\nb,31.12.9999\nc,Alive\nd,2020-01-11\ne,spring"
    assert derive_column_lists(text, patient=patient)["time"] == [100, 100, 100, 10, None]


def test_arithmetic_cuts_and_recoding_on_one_table():
    text = """
        variables: {height cm: {range: [100, 250], missing: [999]}, seen: {range: [2000-01-01, 2030-01-01]}}
        derive:
          class: {cut: bmi, at: [25, 30]}
          bmi: {formula: "Weight / (`height cm` / 100)^2"}
          wait: {formula: "max(seen - birth_date, 0) if 50 < weight <= 100 else -1"}
          smokes: {recode: smoking, into: {ever: [current, former], never: 0}, otherwise: unclear}"""
    patient = """id,weight,height cm,smoking,birth_date,seen
        a,100,200,Former,2020-01-01,11.01.2020
        b,101,0,0.0,,
        c,80,999,pipe,2020-01-01,
        d,1e308,1e-300,NA,,"""
    columns = derive_column_lists(text, patient=patient)
    assert columns["bmi"] == [25, None, None, None]
    assert columns["class"] == ["25 to under 30", None, None, None]
    assert columns["wait"] == [10, -1, None, -1]
    assert columns["smokes"] == ["ever", "never", "unclear", None]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({}, "no event table `labs`; event tables go in a directory"),
        ({"labs": "id,day,value\na,2020,1"}, "no column `date`, only id, day, value"),
    ],
)
def test_missing_table_or_column_is_refused(tables, message):
    with pytest.raises(SiteRefusedError, match=message):
        derive_column_lists(LABS + "derive: {x: {last: lab, within: any time}}", patient=SINGLE_PATIENT, **tables)


ALL_OPERATIONS = """
    events:
      start: {table: t, icd10: I1}
      lab: {table: t, unit: mg/dL, molar_mass: 180}
      word: {table: t}
    cohort:
      index: {first: start}
      washout: 10 days
      records: t
      include: {age: {at_least: 1}}
      exclude: {high: {any: lab, within: index}}
    derive:
      age: {age_at: index}
      last: {last: lab, within: any time before}
      mean: {mean: lab, within: any time}
      word: {first: word, within: any time}
      n: {count: lab, within: [1 year before, 1 year after]}
      time: {time_to: start, until: [last record, 2 years]}
      event: {event_of: time}
      odd: {formula: exp(mean) / (n - 1) + log(last) ^ time}
      band: {cut: odd, at: 1}"""

ids = st.sampled_from(["a", "b", "c", "", None])
invalid_cells = st.none() | st.text(max_size=12)
dates = (
    st.dates(date(2019, 1, 1), date(2021, 1, 1)).map(str) | st.dates().map(str) | st.just("03/04/2020") | invalid_cells
)
values = st.floats().map(str) | st.floats(0, 9).map(str) | st.just("<5") | invalid_cells
units = st.sampled_from(["mg/dL", "mmol/L", "10*99.10*99/L", None]) | invalid_cells
records = st.lists(
    st.tuples(ids, dates, st.sampled_from(["I10", "I11", "J1"]) | invalid_cells, values, units), max_size=30
)


def build_string_table(names, rows):
    return pa.table(
        {name: pa.array([row[index] for row in rows], pa.string()) for index, name in enumerate(names.split())}
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(dates, st.none() | dates), min_size=3, max_size=3), records, st.randoms())
def test_no_value_raises_and_no_patient_depends_on_another(vital_dates, records, random):
    def derive_table(people, records):
        patient = build_string_table("id birth_date death_date", people)
        events = build_string_table("id date code value unit", records)
        return run_derivation(ALL_OPERATIONS, patient=patient, t=events).table

    people = [(id, *patient_dates) for id, patient_dates in zip("abc", vital_dates, strict=True)]
    patient_records = [record for record in records if record[0] == "b"]
    random.shuffle(patient_records)
    assert derive_table(people, records).slice(1, 1).equals(derive_table(people[1:2], patient_records))


def test_fixed_index_excludes_patients_not_alive_on_that_date():
    text = "cohort: {index: {date: 2020-01-01}}"
    patient = "id,birth_date,death_date\na,1950,2019-12-31\nb,1950,2020-01-01\nc,2020-01-01,\nd,2020-01-02,\ne,,"
    assert derive_column_lists(text, patient=patient)["exit_step"] == [0, 1, 1, 0, 1]
    assert derive_column_lists(text, patient="id,death_date\na,2019\nb,2021")["exit_step"] == [0, 1]
    assert build_analysis(text).list_columns_read() == ["birth_date", "death_date"]
