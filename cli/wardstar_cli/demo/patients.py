"""Deterministic synthetic patients for the demo."""

import csv
import io
import random
from dataclasses import asdict, dataclass, fields
from datetime import date
from typing import Any


@dataclass(frozen=True)
class Patient:
    """A synthetic patient, with age in years and systolic blood pressure in mmHg."""

    id: str
    age: int
    sex: str
    systolic: int

    def to_fhir(self) -> dict[str, Any]:
        """Return a FHIR Patient resource whose birth date matches `age` in the current year."""
        birth_date = date(date.today().year - self.age, 1, 1)
        return {"resourceType": "Patient", "id": self.id, "gender": self.sex, "birthDate": birth_date.isoformat()}


def generate_patients(site: str, count: int) -> list[Patient]:
    """Return `count` synthetic patients, with the name `site` as the random seed."""
    rng = random.Random(site)
    mean_age = rng.uniform(50, 65)
    ages = [min(max(round(rng.gauss(mean_age, 15)), 18), 100) for _ in range(count)]
    return [
        Patient(f"{site}-{number}", age, rng.choice(["female", "male"]), round(rng.gauss(105 + age / 2, 14)))
        for number, age in enumerate(ages, 1)
    ]


def to_csv(patients: list[Patient]) -> str:
    """Return `patients` as CSV text with a header row."""
    writer = csv.DictWriter(buffer := io.StringIO(), [field.name for field in fields(Patient)], lineterminator="\n")
    writer.writeheader()
    writer.writerows(map(asdict, patients))
    return buffer.getvalue()
