"""Data-quality findings. Their counts are exact, so only the steward may see them."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto


class FindingCode(StrEnum):
    """What a finding counts."""

    DATASET_PATIENTS = auto()
    COHORT_PATIENTS = auto()
    UNDECIDED_PATIENTS = auto()
    CAPPED_PATIENTS = auto()
    BLANK_ID = auto()
    EXCLUDED_ROWS = auto()
    MISSING = auto()
    CLIPPED = auto()
    UNKNOWN_LEVEL = auto()
    AMBIGUOUS_DATE = auto()
    UNDATED_DEATH = auto()
    RECORDS = auto()
    UNKNOWN_PATIENT = auto()
    AMBIGUOUS_PATIENT = auto()
    UNKNOWN_MEDICATION = auto()
    OTHER_CODE_SYSTEM = auto()
    UNREADABLE_DATE = auto()
    UNREADABLE_NUMBER = auto()
    CENSORED_VALUE = auto()
    MISSING_UNIT = auto()
    UNCONVERTIBLE_UNIT = auto()
    UNEXPECTED_UNIT = auto()


_LABELS = {
    FindingCode.DATASET_PATIENTS: "patients in the dataset",
    FindingCode.COHORT_PATIENTS: "patients in the cohort",
    FindingCode.UNDECIDED_PATIENTS: "patients left out by the filter over a missing or unknown value",
    FindingCode.CAPPED_PATIENTS: "patients with more than {cause} rows",
    FindingCode.BLANK_ID: "rows with no patient id, left out",
    FindingCode.EXCLUDED_ROWS: "rows lost at: {cause}",
    FindingCode.MISSING: "missing",
    FindingCode.CLIPPED: "clipped",
    FindingCode.UNKNOWN_LEVEL: "unknown level",
    FindingCode.AMBIGUOUS_DATE: (
        "dates that could be day-first or month-first, read as missing; set the dataset's `dates`"
    ),
    FindingCode.UNDATED_DEATH: "patients who died on an unknown day, with no follow-up",
    FindingCode.RECORDS: "records",
    FindingCode.UNKNOWN_PATIENT: "records of no known patient",
    FindingCode.AMBIGUOUS_PATIENT: "records that fit several patients, and count for each",
    FindingCode.UNKNOWN_MEDICATION: "records of the table whose Medication is not in the dataset",
    FindingCode.OTHER_CODE_SYSTEM: "wanted codes under another system, left out",
    FindingCode.UNREADABLE_DATE: "records with no readable date",
    FindingCode.UNREADABLE_NUMBER: "records with no readable number",
    FindingCode.CENSORED_VALUE: "values such as <5, read as missing",
    FindingCode.MISSING_UNIT: "values with no unit, read as missing",
    FindingCode.UNCONVERTIBLE_UNIT: "values in {cause!r} that cannot be converted, read as missing",
    FindingCode.UNEXPECTED_UNIT: "values that have a unit, read as missing since the analysis gives none",
}


@dataclass(frozen=True)
class Finding:
    """The number of patients, rows or records to which `code` applies."""

    code: FindingCode
    count: int
    column: str | None = None
    """The column of the patient table that it concerns, if any."""
    events: str | None = None
    """The name of the set of event records that it concerns, if any."""
    cause: str = ""
    """The detail that some codes need: the unit, the cohort step or the row limit."""

    @property
    def label(self) -> str:
        """The text shown beside `count`."""
        text = _LABELS[self.code].format(cause=self.cause)
        return f"{subject}: {text}" if (subject := self.column or self.events) else text


def get_counts_by_label(findings: Iterable[Finding]) -> dict[str, int]:
    """Return the count of each of `findings` by its label, for display."""
    return {finding.label: finding.count for finding in findings}
