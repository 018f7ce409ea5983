"""Writes made-up FHIR files for three hospitals: python make_patients.py FOLDER [PATIENTS_EACH]

Older, heavier and diabetic patients get the ACE inhibitor more often, and have more strokes. The drug itself
lowers the hazard of stroke by 30%, which a plain comparison hides.
"""

import json
import sys
from collections import defaultdict
from datetime import date, timedelta
from pathlib import Path

import numpy as np

SITES = {"berlin": 60, "lyon": 63, "porto": 66}
"""With their patients' mean age."""
HAZARD_RATIO = 0.7

ATC, ICD10, LOINC = "http://www.whocc.no/atc", "http://hl7.org/fhir/sid/icd-10", "http://loinc.org"


def resources_of(id, mean_age, random):
    age, bmi = np.clip(random.normal([mean_age, 28], [11, 4]), [18, 16], [95, 50])
    diabetic = random.random() < 0.25
    risk = 0.05 * (age - 63) + 0.06 * (bmi - 28) + 0.8 * (diabetic - 0.25)
    on_ace = random.random() < 1 / (1 + np.exp(-risk))
    stroke = random.exponential(1 / (0.07 * np.exp(risk) * (HAZARD_RATIO if on_ace else 1)))
    last_visit = random.uniform(3, 8)
    start = date(2012, 1, 1) + timedelta(days=int(random.integers(1461)))

    def day(years):
        return str(start + timedelta(days=int(np.ceil(years * 365.25))))

    def record(kind, name, **fields):
        return {"resourceType": kind, "id": f"{id}-{name}", "subject": {"reference": f"Patient/{id}"}, **fields}

    def coded(system, code):
        return {"coding": [{"system": system, "code": code}]}

    yield {"resourceType": "Patient", "id": id, "birthDate": day(-age), "gender": random.choice(["female", "male"])}
    for name, years in (("first", -2), ("last", last_visit)):
        yield record("Encounter", name, status="finished", period={"start": day(years)}, **{"class": {"code": "AMB"}})
    drug = coded(ATC, "C09AA05" if on_ace else "C03AA03")
    yield record(
        "MedicationRequest", "drug", status="active", intent="order", authoredOn=day(0), medicationCodeableConcept=drug
    )
    value = {"value": round(bmi, 1), "code": "kg/m2"}
    yield record(
        "Observation",
        "bmi",
        status="final",
        code=coded(LOINC, "39156-5"),
        effectiveDateTime=day(-0.2),
        valueQuantity=value,
    )
    if diabetic:
        yield record("Condition", "diabetes", code=coded(ICD10, "E11.9"), onsetDateTime=day(-1.5))
    if stroke < last_visit:
        yield record("Condition", "stroke", code=coded(ICD10, "I63.9"), onsetDateTime=day(stroke))


def main(folder, patients=4000):
    random = np.random.default_rng(1)
    for site, mean_age in SITES.items():
        lines = defaultdict(list)
        for number in range(int(patients)):
            for resource in resources_of(f"{site}-{number}", mean_age, random):
                lines[resource["resourceType"]].append(json.dumps(resource) + "\n")
        Path(folder, site).mkdir(parents=True, exist_ok=True)
        for kind, content in lines.items():
            Path(folder, site, f"{kind}.ndjson").write_text("".join(content))


if __name__ == "__main__":
    main(*sys.argv[1:])
