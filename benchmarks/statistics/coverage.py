"""Measure how often private 95% intervals cover the population value, over seeded studies on the real engine.

    python benchmarks/statistics/coverage.py [FILTER] [--studies 1000] [--patients 1000 20000] [--epsilon 1 3]

Each file in cases/ defines `CASES`, a list of dicts with the fields of `Case`. The exit status is 1 if any coverage
is below `--min-coverage`.
"""

import argparse
import re
import runpy
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from wardstar.data.cohorts.cohort import Cohort
from wardstar.data.cohorts.encoding import encode_table
from wardstar.engine.in_memory import build_simulated_federation
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.spec.loading import read_analysis

SITE_FRACTIONS = {"a": 0.4, "b": 0.3, "c": 0.2, "d": 0.1}
"""Each site's fraction of the patients."""
DELTA = 1e-6


@dataclass(frozen=True)
class Case:
    """A population with known parameters, and an analysis that estimates them."""

    name: str
    generate_table: Callable[[np.random.Generator, int], Any]
    """Generates the given number of patients, as a data frame or a dict of columns. Called once per site."""
    analysis: Mapping[str, Any]
    """The analysis, without `sites` and `privacy`."""
    get_intervals: Callable[[Any], Mapping[str, tuple[Any, float]]]
    """Maps a result to {quantity: (interval, true value)}. An interval or endpoint that is None is unbounded.

    To check a test's type I error rate, return ((0.05, 1), p_value) under a true null hypothesis.
    """


@dataclass(frozen=True)
class Coverage:
    """The fraction of studies whose interval covered one quantity, at one setting."""

    quantity: str
    patient_count: int
    epsilon: float
    noise_by: str
    covered: float
    median_width: float


def find_cases(pattern: str = "") -> list[Case]:
    """Return the cases whose `file/name` matches the regular expression `pattern`."""
    return [
        Case(**fields)
        for path in sorted((Path(__file__).parent / "cases").glob("*.py"))
        for fields in runpy.run_path(str(path))["CASES"]
        if re.search(pattern, f"{path.stem}/{fields['name']}")
    ]


def measure_coverage(
    case: Case,
    study_count: int,
    patient_count: int,
    epsilons: Sequence[float] = (1, 3),
    noise_modes: Sequence[str] = ("hub", "sites"),
    seed: int = 0,
) -> Iterator[Coverage]:
    """Yield the coverage of each quantity in `case` for each combination of `epsilons` and `noise_modes`.

    In each study, all combinations use the same patients and independent noise.
    """
    analyses = {
        (epsilon, noise_by): _build_analysis(case, epsilon, noise_by)
        for epsilon, noise_by in product(epsilons, noise_modes)
    }
    samples = defaultdict(list)
    for study_index in range(study_count):
        rng = np.random.default_rng([seed, zlib.crc32(case.name.encode()), patient_count, study_index])
        cohorts = _generate_cohorts(case, next(iter(analyses.values())), rng, patient_count)
        for setting, validated in analyses.items():
            outcome, _ = build_simulated_federation(validated, cohorts, seed=int(rng.integers(2**63))).run()
            for quantity, (interval, true_value) in case.get_intervals(outcome.result).items():
                low, high = interval or (None, None)
                low, high = -np.inf if low is None else low, np.inf if high is None else high
                samples[quantity, *setting].append((low <= true_value <= high, high - low))
    for (quantity, epsilon, noise_by), pairs in sorted(samples.items()):
        covered, widths = zip(*pairs, strict=True)
        yield Coverage(quantity, patient_count, epsilon, noise_by, float(np.mean(covered)), float(np.median(widths)))


def _build_analysis(case: Case, epsilon: float, noise_by: str) -> ValidatedAnalysis:
    privacy = {"epsilon": epsilon, "delta": DELTA, "noise_by": noise_by}
    return ValidatedAnalysis.validate_analysis(
        read_analysis(case.analysis, sites=list(SITE_FRACTIONS), privacy=privacy)
    )


def _generate_cohorts(
    case: Case, validated: ValidatedAnalysis, rng: np.random.Generator, patient_count: int
) -> dict[str, Cohort]:
    tables = {
        site: pa.table(case.generate_table(rng, round(fraction * patient_count)))
        for site, fraction in SITE_FRACTIONS.items()
    }
    return {
        site: encode_table(table, validated.analysis.patient, validated.analysis, validated.input_columns).cohort
        for site, table in tables.items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "filter", nargs="?", default="", help="only cases whose `file/name` matches this regular expression"
    )
    parser.add_argument("--studies", type=int, default=1000)
    parser.add_argument("--patients", type=int, nargs="+", default=[1000, 20_000])
    parser.add_argument("--epsilon", type=float, nargs="+", default=[1, 3])
    parser.add_argument("--noise-by", nargs="+", choices=["hub", "sites"], default=["hub", "sites"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--min-coverage", type=float, default=0.93, help="the lowest acceptable coverage")
    options = parser.parse_args()
    if not (cases := find_cases(options.filter)):
        parser.error(f"no case name matches `{options.filter}`")

    print(f"{'case':<28}{'quantity':<26}{'patients':>9}{'ε':>4}{'noise':>7}{'covered':>9}{'median width':>14}")
    lowest = 1.0
    for case, patient_count in product(cases, options.patients):
        for row in measure_coverage(
            case, options.studies, patient_count, options.epsilon, options.noise_by, options.seed
        ):
            lowest = min(lowest, row.covered)
            print(
                f"{case.name:<28}{row.quantity:<26}{patient_count:>9}{row.epsilon:>4g}{row.noise_by:>7}"
                f"{row.covered:>9.1%}{row.median_width:>14.4g}{'  LOW' * (row.covered < options.min_coverage)}",
                flush=True,
            )
    print(f"Lowest coverage over {options.studies:,} studies: {lowest:.1%}")
    return int(lowest < options.min_coverage)


if __name__ == "__main__":
    sys.exit(main())
