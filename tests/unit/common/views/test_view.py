"""The structure of views, their errors and their limits."""

import pytest

from wardstar.errors import InvalidInputError
from wardstar.views import Column, compile_view

PATIENT = {"resourceType": "Patient", "id": "p", "name": [{"given": ["a", "b"]}, {"family": "f"}]}


def build_column(path="id", name="c", **fields):
    return {"column": [{"name": name, "path": path, **fields}]}


def build_view(*selects, **fields):
    return {"resource": "Patient", "select": list(selects), **fields}


def build_nested_select(depth):
    return {"select": [build_nested_select(depth - 1)]} if depth else build_column()


def test_columns_and_rows():
    first_name_select = {"forEachOrNull": "given", **build_column("$this", "given")}
    compiled = compile_view(
        build_view(
            build_column(type="id"),
            {"forEach": "name", **build_column("%rowIndex", "n"), "select": [first_name_select]},
            title="Names",
        )
    )
    assert compiled.columns == (Column("c", "id", False), Column("n", "integer", False), Column("given", None, False))
    assert compiled.rows(PATIENT) == [("p", 0, "a"), ("p", 0, "b"), ("p", 1, None)]
    assert compiled.rows(PATIENT | {"resourceType": "Person"}) == []


def test_for_each_or_null_gives_null_row_only_for_empty_collection():
    inner = {"forEach": "absent", **build_column("'x'")}
    assert compile_view(build_view({"forEachOrNull": "absent", "select": [inner]})).rows(PATIENT) == [(None,)]
    assert compile_view(build_view({"forEachOrNull": "name", "select": [inner]})).rows(PATIENT) == []


def test_views_at_the_limits_compile():
    codes = " | ".join(f"'{number}'" for number in range(2000))
    assert compile_view(build_view(build_column(f"'1999' in ({codes})"))).rows(PATIENT) == [(True,)]
    assert compile_view(build_view(build_nested_select(13))).rows(PATIENT) == [("p",)]
    assert compile_view(build_view(build_column("id" + ".first()" * 98))).rows(PATIENT) == [("p",)]
    assert compile_view(build_view(build_column("select(" * 49 + "id" + ")" * 49))).rows(PATIENT) == [("p",)]


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (build_view(build_column(), wher=[]), "wher: is not a field here; did you mean `where`"),
        (build_view({"foreach": "name"}), "select.0.foreach: .*did you mean `forEach`"),
        (build_view({"forEach": "name", "repeat": ["name"]}), "select.0: keep one of"),
        (build_view(build_column(name="a b")), "select.0.column.0.name: use up to 255 letters"),
        (build_view(build_column(), build_column()), "2 columns are named `c`"),
        (build_view({}), "no column"),
        (build_view(build_column(), resource="Patinet"), "resource: name a resource type"),
        (build_view(build_column("Gender")), "not a FHIR type"),
        (build_view(build_column('gender = "male"')), r"select.0.column.0 \(c\): .*character 10.*single quotes"),
        (build_view(build_column("name.where(")), "ends too early"),
        (build_view(build_column("link.other.resolve()")), r"resolve\(\) is not supported; use"),
        (build_view(build_column("name.first(1)")), "takes 0 arguments"),
        (build_view(build_column("deceased.ofType(DateTme)")), "not a FHIR type"),
        (build_view(build_column("deceased.first().ofType(dateTime)")), "straight after"),
        (build_view(build_column("link.other.getReferenceKey(patient)")), "expected a resource type"),
        (build_view(build_column("@2023-02-29")), "not a date"),
        (build_view(build_column(type="text")), "not a FHIR type"),
        (
            build_view(build_column(), constant=[{"name": "n", "valueInteger": "1"}]),
            "constant.0: `valueInteger` does not hold",
        ),
        (build_view(build_column(), constant=[{"name": "rowIndex", "valueInteger": 1}]), "defined already"),
        (build_view({"unionAll": [build_column(), build_column(collection=True)]}), "select.0.unionAll.1: give it"),
        (build_view(build_nested_select(20)), "nested more than 32"),
        (build_view(build_column("-" * 5000 + "1")), "more than 100 steps"),
        (build_view(build_column("1" + " + 1" * 30_000)), "more than 100,000 characters"),
        (build_view(build_column(), description="x" * 2**20), "larger than 1 MiB"),
        ([], "expected"),
    ],
)
def test_invalid_view_is_rejected(definition, message):
    with pytest.raises(InvalidInputError, match=message):
        compile_view(definition)


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (build_view(build_column(name="a"), build_column("name.given")), r"select.1.column.0 \(c\): it gives several"),
        (build_view({"forEach": "name", **build_column("given + 'x'")}), r"select.0.column.0 \(c\): .*got several"),
        (build_view(build_column("name.first()")), "an element with parts"),
        (build_view(build_column(type="integer")), "not of the column's `type`"),
        (build_view(build_column(), where=[{"path": "id"}]), "where.0.path: it must give true or false"),
        (build_view({"repeat": ["$this"], **build_column()}), "select.0.repeat: it goes more than 100 deep"),
        (
            build_view(*({"forEach": "name", **build_column(name=f"c{n}")} for n in range(20))),
            "more than 1,000,000 rows",
        ),
        (build_view(build_column("id" + ".select($this & $this)" * 40)), "builds a text of more than"),
    ],
)
def test_evaluation_error_reports_field_path(definition, message):
    compiled = compile_view(definition)
    with pytest.raises(InvalidInputError, match=message):
        compiled.rows(PATIENT)
