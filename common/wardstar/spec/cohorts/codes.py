"""Clinical vocabularies: their code formats, their system identifiers, and matching against code sets."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Vocabulary:
    """A code system such as LOINC or ICD-10, whose codes match exactly or, with `by_prefix`, by prefix."""

    title: str
    code_pattern: str
    example: str
    system_pattern: str
    """A regular expression to search for in a system's name or URI, reduced to lower-case letters and digits."""
    by_prefix: bool = False

    def validate_code(self, raw_code: str) -> str:
        """Return `raw_code` normalized. Raise ValueError if it is malformed or is a reversed range."""
        code = raw_code.strip().upper().replace("\u2013", "-")
        if self.by_prefix:
            code = re.sub(r"(\.?[*%]|\.[-X])$", "", code).replace(" ", "")
        if not re.fullmatch(self.code_pattern, code):
            raise ValueError(f"`{raw_code[:40]}` is not a valid {self.title} code; write one such as {self.example}")
        if self.by_prefix and "-" in code and code[:3] > code[-3:]:
            raise ValueError(f"`{code}` ends before it starts; put the lower code first")
        return code

    def matches_system(self, system: str) -> bool:
        """Return whether the name or URI `system` identifies this vocabulary."""
        return bool(re.search(self.system_pattern, re.sub(r"[^a-z0-9]", "", system.lower().partition("|")[0])))

    def build_matcher(self, requested_codes: Sequence[str]) -> Callable[[str], bool]:
        """Return a predicate for `requested_codes`, which are prefixes or ranges if `by_prefix` is set."""
        if not self.by_prefix:
            exact_codes = frozenset(requested_codes)
            # pandas appends `.0` to the integers in a column with missing values.
            return lambda code: code.upper().removesuffix(".0") in exact_codes
        prefixes = tuple(_normalize_code(code) for code in requested_codes if "-" not in code)
        blocks = [code.split("-") for code in requested_codes if "-" in code]
        return lambda code: (
            _normalize_code(code).startswith(prefixes)
            or any(low <= _normalize_code(code)[:3] <= high for low, high in blocks)
        )


def _normalize_code(code: str) -> str:
    return code.upper().replace(".", "").replace(" ", "")


_HL7_OID_PREFIX = "2.16.840.1.113883.6.".replace(".", "")
_ICD10_CATEGORY = "[A-Z][0-9][0-9A-Z]"

VOCABULARIES = {
    "loinc": Vocabulary("LOINC", r"(L[AP])?[0-9]{1,7}-[0-9]", "39156-5", rf"loinc|^ln$|{_HL7_OID_PREFIX}1$"),
    "snomed": Vocabulary("SNOMED CT", r"[0-9]{6,18}", "38341003", rf"snomed|^sct$|{_HL7_OID_PREFIX}96$"),
    "icd10": Vocabulary(
        "ICD-10",
        rf"[A-Z][0-9]?|{_ICD10_CATEGORY}(\.?[0-9A-Z]{{1,4}})?|{_ICD10_CATEGORY}-{_ICD10_CATEGORY}",
        "I10, E11.9 or I20-I25",
        rf"(icd|cim|cie)10(?!.*pcs)|{_HL7_OID_PREFIX}(3|90)$",
        by_prefix=True,
    ),
    "atc": Vocabulary(
        "ATC",
        r"[A-Z]([0-9]{2}([A-Z]([A-Z]([0-9]{2})?)?)?)?",
        "C09 or C09AA05",
        rf"atc(gm|de)?$|{_HL7_OID_PREFIX}73$",
        True,
    ),
    "rxnorm": Vocabulary("RxNorm", r"[0-9]{1,9}", "314076", rf"rxnorm|{_HL7_OID_PREFIX}88$"),
}
