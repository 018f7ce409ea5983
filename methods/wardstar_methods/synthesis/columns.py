"""The discretisation of a column: fine-grained slots, grouped into the bins that are a model attribute's values."""

import re
from datetime import date
from typing import Annotated, Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from wardstar.spec.variables import Level, to_number
from wardstar.typing import Floats
from wardstar_methods.synthesis.counting import EXTRA_SLOT_COUNT, MISSING_SLOT, OTHER_SLOT, ColumnCoding
from wardstar_methods.synthesis.pgm.sampling import Codes, sample_stratified

UNKNOWN_LEVEL = "other"

_INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,17}")


def from_ticks(ticks: NDArray[Any], decimals: int) -> Floats:
    """Convert `ticks`, in units of 10 ** -decimals, to floats."""
    # Dividing by an exact power of ten gives the double nearest to the decimal.
    numbers: Floats = ticks / 10.0**decimals if decimals >= 0 else ticks * 10.0**-decimals
    return numbers


class DiscretizedColumn(BaseModel):
    """A discretised column.

    Its slots are its levels, or the intervals between its edges, followed by the three extra slots.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    name: str
    levels: tuple[Level, ...] = ()
    edges: tuple[Annotated[int, Field(ge=-(2**53), le=2**53)], ...] = ()
    """Interval edges in ticks, which are units of the last decimal place. An interval excludes its upper edge."""
    decimals: int = Field(0, ge=-120, le=120)
    dated: bool = False
    bins: tuple[Annotated[int, Field(ge=-1, lt=2**15)], ...] = ()
    """The bin of each slot. Slots in bin -1 are never sampled. If empty, each slot is a separate bin."""
    weights: tuple[Annotated[float, Field(gt=0, le=1)], ...] = ()
    """The probability of each slot within its bin."""

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if bool(self.levels) == (len(self.edges) > 1) or (np.diff(self.edges) <= 0).any():
            raise ValueError("a column has either levels or ascending edges")
        if self.dated and not all(to_number(date.min) <= edge <= to_number(date.max) + 1 for edge in self.edges):
            raise ValueError("a date column's edges are outside the range of valid dates")
        used = set(self.bins) - {-1}
        if self.bins and not (
            len(self.bins) == len(self.weights) == self.slot_count and used == {0, *range(self.size)}
        ):
            raise ValueError("a column's bins and weights do not match its slots")
        return self

    @property
    def slot_count(self) -> int:
        """The number of slots, including the extra ones."""
        return (len(self.levels) or len(self.edges) - 1) + EXTRA_SLOT_COUNT

    @property
    def size(self) -> int:
        """The number of bins."""
        return self.coding.size

    @property
    def coding(self) -> ColumnCoding:
        """The cuts and bins with which a site encodes this column."""
        cuts = from_ticks(np.array(self.edges[1:-1]) - 0.5, self.decimals)
        return ColumnCoding(self.name, cuts, np.array(self.bins or range(self.slot_count), np.int16))

    def sample_values(self, bins: Codes, rng: np.random.Generator) -> pa.Array:
        """Return one random value within each of `bins`."""
        slots = self.sample_slots(bins, rng)
        if self.levels:
            return self.decode_slots(slots)
        widths = np.append(np.diff(self.edges), [1] * EXTRA_SLOT_COUNT)
        return self.decode_slots(slots, rng.integers(widths[slots]))

    def sample_slots(self, bins: Codes, rng: np.random.Generator) -> Codes:
        """Return one random slot within each of `bins`, in proportion to `weights`."""
        slots, weights = np.empty(len(bins), np.intp), np.array(self.weights)
        for rows, bin_slots in zip(
            self._group_indices_by_bin(bins), self._group_indices_by_bin(self.coding.bins), strict=True
        ):
            one_group = np.zeros(len(rows), np.intp)
            sampled = (
                sample_stratified(weights[None, bin_slots], one_group, one_group, rng)
                if len(bin_slots) > 1
                else one_group
            )
            slots[rows] = bin_slots[rng.permutation(sampled)]
        return slots

    def decode_slots(self, slots: Codes, offsets: NDArray[np.int64] | int = 0) -> pa.Array:
        """Return the values of `slots` in the column's Arrow type.

        A numeric value is `offsets` ticks above the start of its slot.
        """
        if self.levels:
            return self._build_labels().take(slots)
        ticks = np.append(self.edges[:-1], [0] * EXTRA_SLOT_COUNT)[slots] + offsets
        missing = slots >= self.slot_count - EXTRA_SLOT_COUNT
        if self.dated:
            return pa.array(ticks.astype(np.int32), pa.date32(), mask=missing)
        return pa.array(from_ticks(ticks, self.decimals) if self.decimals else ticks, mask=missing)

    def format_bin_labels(self) -> list[str]:
        """Return a display label for each bin."""
        slots = np.arange(self.slot_count)
        firsts = self.decode_slots(slots).to_pylist()
        lasts = self.decode_slots(slots, np.append(np.diff(self.edges) - 1, [0] * EXTRA_SLOT_COUNT)).to_pylist()
        labels = []
        for bin_slots in self._group_indices_by_bin(self.coding.bins):
            first, last = firsts[bin_slots[0]], lasts[bin_slots[-1]]
            if bin_slots[0] == self.slot_count + MISSING_SLOT:
                labels.append("(missing)")
            elif first == last:
                labels.append(str(first))
            else:
                labels.append(f"{first} and {len(bin_slots) - 1} more" if self.levels else f"{first} to {last}")
        return labels

    def _group_indices_by_bin(self, bins: NDArray[Any]) -> list[Codes]:
        """Return, for each bin, the indices at which it occurs in `bins`."""
        order = np.argsort(bins.astype(np.int16), kind="stable")
        return np.split(order, np.searchsorted(bins[order], np.arange(self.size)))[1:]

    def _build_labels(self) -> pa.Array:
        has_other = not self.bins or self.bins[OTHER_SLOT] >= 0
        labels = pa.array([*self.levels, UNKNOWN_LEVEL if has_other else None, None, None], pa.string())
        if not has_other and all(map(_INTEGER_PATTERN.fullmatch, self.levels)):
            return labels.cast(pa.int64())
        if not has_other and set(self.levels) <= {"true", "false"}:
            return labels.cast(pa.bool_())
        return labels
