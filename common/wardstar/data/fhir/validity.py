"""Validation of a sample of Patients against the FHIR specification, for `wardstar node doctor`."""

from pydantic import ValidationError
lazy from fhir.resources.R4B.patient import Patient

from wardstar.data.fhir.patients import FULL_URL_KEY, Resource

SAMPLE_SIZE = 20


def summarize_validity(patients: list[Resource]) -> str:
    """Return how many of `patients` are valid, and the names of invalid elements, without any values."""
    if not patients:
        return "no Patient was found"
    invalid_elements = [element for element in map(_find_invalid_element, patients) if element]
    finding = f"{len(patients) - len(invalid_elements)} of {len(patients)} sampled Patients are valid FHIR R4"
    if not invalid_elements:
        return finding
    return (
        f"{finding} (check {', '.join(sorted(set(invalid_elements))[:5])}; values that cannot be read count as missing)"
    )


def _find_invalid_element(patient: Resource) -> str | None:
    try:
        Patient.model_validate({name: value for name, value in patient.items() if name != FULL_URL_KEY})
    except ValidationError as error:
        return ".".join(["Patient", *map(str, error.errors()[0]["loc"][:1])])
    # The validators of fhir.resources raise these on malformed input.
    except ValueError, TypeError, LookupError, AttributeError:
        return "Patient"
    return None
