"""HL7's conformance suite for SQL on FHIR."""

import json
import tarfile

from support.requirements import require_shared_path
from wardstar.errors import InvalidInputError
from wardstar.views import compile_view


def iter_cases():
    with tarfile.open(require_shared_path("data/fhir/sql-on-fhir-tests.tar.gz")) as archive:
        for member in archive:
            if "/tests/" in member.name and member.isfile():
                suite = json.load(archive.extractfile(member))
                for case in suite["tests"]:
                    yield f"{member.name}: {case['title']}", case, suite["resources"]


def find_mismatch(case, resources):
    try:
        view = compile_view(case["view"])
        names = [column.name for column in view.columns]
        rows = [dict(zip(names, row, strict=True)) for resource in resources for row in view.rows(resource)]
    except InvalidInputError as error:
        return None if case.get("expectError") else str(error)
    if case.get("expectError") or names != case.get("expectColumns", names):
        return names
    return None if canonicalize_rows(rows) == canonicalize_rows(case["expect"]) else rows


def canonicalize_rows(rows):
    """Serialize `rows` so that order is ignored, 2 equals 2.0, and true differs from 1."""
    return sorted(json.dumps(row, sort_keys=True) for row in json.loads(json.dumps(rows), parse_int=float))


def test_every_case_passes():
    mismatches = {title: find_mismatch(case, resources) for title, case, resources in iter_cases()}
    assert {title: mismatch for title, mismatch in mismatches.items() if mismatch is not None} == {}
    assert len(mismatches) == 144
