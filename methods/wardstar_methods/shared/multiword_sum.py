"""Multi-word fixed-point encodings of a site's totals, so that a secure sum loses no precision to a range or a unit.

A total is split into 40-bit words, which the engine sums independently. Fractions are exact. Floats are vectorised, and
have a far wider range.
"""

from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from wardstar.privacy.layouts import Total
from wardstar.typing import Floats

_BASE = 2**40
_FLOAT_WORD_SCALES = float(_BASE) ** np.arange(5, -7, -1)
_DEFAULT_WORD_COUNT = 6
"""One word for a fraction's integer part, and 200 fractional bits."""

MAX_FLOAT = 2.0**239
"""A float of larger magnitude, or NaN, is encoded as this value."""


def build_fraction_layout(total_count: int, word_count: int = _DEFAULT_WORD_COUNT) -> Total:
    """Return the layout for `total_count` fractions of `word_count` words each."""
    return Total(total_count * word_count, bound=_BASE, resolution=1)


def encode_fractions(totals: Iterable[Fraction | int], word_count: int = _DEFAULT_WORD_COUNT) -> Floats:
    """Encode each total as `word_count` words, least significant first. Each total must lie within ±2^40."""
    encoded = []
    for total in totals:
        remainder = round(total * _BASE ** (word_count - 1))
        for _ in range(word_count - 1):
            remainder, word = divmod(remainder, _BASE)
            encoded.append(word)
        encoded.append(remainder)
    return np.array(encoded, np.float64)


def decode_fractions(summed: Floats, word_count: int = _DEFAULT_WORD_COUNT) -> list[Fraction]:
    """Decode the element-wise sum of outputs of `encode_fractions`."""
    return [
        Fraction(sum(int(word) * _BASE**index for index, word in enumerate(encoded)), _BASE ** (word_count - 1))
        for encoded in summed.reshape(-1, word_count)
    ]


def build_float_layout(total_count: int) -> Total:
    """Return the layout for `total_count` floats."""
    return build_fraction_layout(total_count, len(_FLOAT_WORD_SCALES))


def encode_floats(totals: Floats) -> Floats:
    """Encode `totals` as signed words: the most significant word of every total, then the next, and so on."""
    remainder = np.where(np.abs(totals) < MAX_FLOAT, totals, MAX_FLOAT)
    encoded = np.empty((len(_FLOAT_WORD_SCALES), len(remainder)))
    for scale, word in zip(_FLOAT_WORD_SCALES, encoded, strict=True):
        np.trunc(remainder / scale, out=word)
        remainder -= word * scale
    return encoded.ravel()


def decode_floats(summed: Floats) -> Floats:
    """Decode the element-wise sum of outputs of `encode_floats`."""
    totals: Floats = (summed.reshape(len(_FLOAT_WORD_SCALES), -1) * _FLOAT_WORD_SCALES[:, None]).sum(axis=0)
    return totals
