"""Conversion between the UCUM units of clinical measurements. An uncertain conversion is never made."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from fractions import Fraction

AS_RECORDED = "as recorded"

_PREFIXES = {"": 0, "k": 3, "h": 2, "d": -1, "c": -2, "m": -3, "u": -6, "mc": -6, "n": -9, "p": -12, "f": -15}
# Each unit's scale, and the dimensions of its numerator and denominator: M mass, L length, T time, N amount, E
# equivalents, I international units, P pressure.
_METRIC_UNITS = {
    "g": ("1", "M", ""),
    "m": ("1", "L", ""),
    "l": ("0.001", "LLL", ""),
    "L": ("0.001", "LLL", ""),
    "s": ("1", "T", ""),
    "mol": ("1", "N", ""),
    "eq": ("1", "E", ""),
    "Eq": ("1", "E", ""),
    "kat": ("1", "N", "T"),
    "U": ("1/60000000", "N", "T"),
    "[IU]": ("1", "I", ""),
    "[iU]": ("1", "I", ""),
    "IU": ("1", "I", ""),
    "Pa": ("1", "P", ""),
    "bar": ("100000", "P", ""),
    "m[Hg]": ("133322", "P", ""),
    "mHg": ("133322", "P", ""),
    "m[H2O]": ("9806.65", "P", ""),
}
_NON_METRIC_UNITS = {
    "%": ("0.01", "", ""),
    "min": ("60", "T", ""),
    "h": ("3600", "T", ""),
    "d": ("86400", "T", ""),
    "wk": ("604800", "T", ""),
    "mo": ("2629800", "T", ""),
    "a": ("31557600", "T", ""),
    **dict.fromkeys(("[lb_av]", "lb", "lbs"), ("453.59237", "M", "")),
    **dict.fromkeys(("[oz_av]", "oz"), ("28.349523125", "M", "")),
    **dict.fromkeys(("[in_i]", "[in_us]", "in"), ("0.0254", "L", "")),
    **dict.fromkeys(("[ft_i]", "ft"), ("0.3048", "L", "")),
}
_ATOMS = {
    prefix + name: (Fraction(scale) * Fraction(10) ** power, numerator, denominator)
    for name, (scale, numerator, denominator) in _METRIC_UNITS.items()
    for prefix, power in _PREFIXES.items()
} | {
    name: (Fraction(scale), numerator, denominator)
    for name, (scale, numerator, denominator) in _NON_METRIC_UNITS.items()
}
_UNIT_ALIASES = {"bpm": "/min", "beats/min": "/min", "mmhg": "mm[Hg]", "Kg": "kg", "°C": "Cel", "°F": "[degF]"}
_TO_KELVIN = {"K": (1.0, 0.0), "Cel": (1.0, 273.15), "[degF]": (5 / 9, 459.67 * 5 / 9)}

# Molar masses in g/mol, with the LOINC codes of the analyte's mass and molar concentrations in blood.
_MOLAR_MASSES = {
    180.16: "2345-7 2339-0 1558-6 14749-6 15074-8 14771-0",  # Glucose
    386.65: "2093-3 14647-2 2085-9 14646-4 2089-1 13457-7 18262-6 22748-8 39469-2",  # Cholesterol, HDL, LDL
    885.7: "2571-8 14927-8",  # Triglycerides, as triolein
    113.12: "2160-0 38483-4 14682-9 59826-8",  # Creatinine
    584.66: "1975-2 14631-6",  # Bilirubin
    40.078: "17861-6 49765-1 2000-8",  # Calcium
    168.11: "3084-1 14933-6",  # Urate
    16114.5: "718-7 59260-0",  # Haemoglobin, as its monomer
}
_HBA1C = frozenset({"4548-4", "17856-6", "59261-8"})
_IFCC_TO_NGSP = 0.09148, 2.152


@dataclass(frozen=True)
class _Unit:
    """A parsed unit. Dimensions never cancel, because mmol/mol and mg/g are not interchangeable with %."""

    scale: Fraction
    numerator: str
    denominator: str


def normalize_unit(unit: str) -> str:
    """Normalize the Unicode and spacing of `unit`, and map common aliases to their UCUM codes."""
    unit = unicodedata.normalize("NFKC", re.sub("(?<=10)(?=[³⁶⁹¹])", "*", unit)).replace("μ", "u").replace(" ", "")
    return _UNIT_ALIASES.get(unit, unit)


def find_conversion(
    source_unit: str, target_unit: str, loinc: Collection[str] = (), molar_mass: float | None = None
) -> tuple[float, float] | None:
    """Return (factor, offset) such that `value * factor + offset` converts `source_unit` to `target_unit`, or None.

    Converting between mass and amount needs `molar_mass` in g/mol, or `loinc` codes of one known analyte.
    """
    source_unit, target_unit = normalize_unit(source_unit), normalize_unit(target_unit)
    if source_unit == target_unit:
        return 1, 0
    if source_unit in _TO_KELVIN and target_unit in _TO_KELVIN:
        (scale, source_offset), (target_scale, target_offset) = _TO_KELVIN[source_unit], _TO_KELVIN[target_unit]
        return scale / target_scale, (source_offset - target_offset) / target_scale
    if loinc and set(loinc) <= _HBA1C and {source_unit, target_unit} == {"%", "mmol/mol"}:
        slope, offset = _IFCC_TO_NGSP
        return (slope, offset) if target_unit == "%" else (1 / slope, -offset / slope)
    source, target = _parse_unit(source_unit), _parse_unit(target_unit)
    if not source or not target or source.denominator != target.denominator:
        return None
    ratio = source.scale / target.scale
    if not 1e-60 < ratio < 1e60:
        return None
    if source.numerator == target.numerator:
        return float(ratio), 0
    known_masses = (mass for mass, codes in _MOLAR_MASSES.items() if loinc and set(loinc) <= set(codes.split()))
    if {source.numerator, target.numerator} == {"M", "N"} and (mass := molar_mass or next(known_masses, None)):
        return float(ratio) * (mass if source.numerator == "N" else 1 / mass), 0
    return None


def _parse_unit(unit: str) -> _Unit | None:
    if not 0 < len(unit) <= 60:
        return None
    scale, sides = Fraction(1), {1: Counter[str](), -1: Counter[str]()}
    # An annotation, such as {beats}, has the value 1.
    for operator, term in re.findall(r"(^|[./])([^./]*)", re.sub(r"\{[^{}]*\}", "", f"1.{unit}")):
        sign = -1 if operator == "/" else 1
        if power := re.fullmatch(r"x?10[*^]([+-]?[0-9]{1,2})", term):
            scale *= Fraction(10) ** (sign * int(power[1]))
        elif term not in ("", "1"):
            match = re.fullmatch(r"(.+?)\^?(-?[1-4])?", term, re.DOTALL)
            if not match or match[1] not in _ATOMS:
                return None
            atom, numerator, denominator = _ATOMS[match[1]]
            exponent = sign * int(match[2] or 1)
            scale *= atom**exponent
            sides[1 if exponent > 0 else -1].update(numerator * abs(exponent))
            sides[-1 if exponent > 0 else 1].update(denominator * abs(exponent))
    numerator, denominator = ("".join(sorted(side.elements())) for side in sides.values())
    # A unit of annotations alone, such as {score} or {tablets}, names what is counted and converts only to itself.
    return _Unit(scale, numerator, denominator) if numerator or denominator or "{" not in unit else None
