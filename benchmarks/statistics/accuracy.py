"""Compare a private logistic regression (5 coefficients, 1,300 patients, ε = 1) with the exact fit and diffprivlib.

    python benchmarks/statistics/accuracy.py [--studies 500] [--peer PYTHON]

`--peer` is a Python interpreter with diffprivlib, scikit-learn<1.6 and scipy<1.18, so 3.13 at most. diffprivlib
fits the pooled rows with pure ε-DP; Wardstar fits 4 sites with (ε, 1e-6)-DP, which is a weaker guarantee. Both get the
same ranges. diffprivlib's columns are centred and scaled by those ranges, and it runs at several penalties.

The error is the median Euclidean distance from the population's coefficients, or from the exact fit, with
standardised covariates. The exit status is 1 if an interval is more than twice as wide as the exact one, or if an
error is more than half of diffprivlib's at its default penalty, C = 1.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

PATIENT_COUNT = 1300
RANGES = {"age": (18, 100), "pressure": (70, 220), "male": (0, 1), "smoker": (0, 1)}
MEANS, STANDARD_DEVIATIONS = np.array([60, 135, 0.5, 0.25]), np.array([12, 18, 0.5, 0.433])
TRUE_COEFFICIENTS = np.array([-0.5, 0.6, 0.4, 0.25, 0.3])
"""The intercept, then the slopes, on the standardised covariates."""
PENALTIES = (0.03, 0.1, 0.3, 1, 3, 10)


def generate_study(seed: int) -> tuple[Any, Any]:
    """Return the covariates and outcomes of one simulated study."""
    rng = np.random.default_rng(seed)
    age, residual = rng.normal(size=(2, PATIENT_COUNT))
    numeric_columns = MEANS[:2] + STANDARD_DEVIATIONS[:2] * np.column_stack([age, 0.4 * age + 0.9165 * residual])
    x = np.column_stack([numeric_columns, rng.random((PATIENT_COUNT, 2)) < MEANS[2:]]).clip(
        *np.transpose(list(RANGES.values()))
    )
    return x, rng.binomial(
        1, 1 / (1 + np.exp(-TRUE_COEFFICIENTS[0] - (x - MEANS) / STANDARD_DEVIATIONS @ TRUE_COEFFICIENTS[1:]))
    )


def standardise_coefficients(intercept: float, slopes: Any) -> Any:
    """Convert coefficients on the raw covariates to coefficients on the standardised covariates."""
    return np.append(intercept + MEANS @ slopes, slopes * STANDARD_DEVIATIONS)


def measure_accuracy(study_count: int, noise_by: str = "hub") -> tuple[Any, Any]:
    """Return each coefficient's median ratio of private to exact interval width, and the fitted coefficients.

    The fits are indexed by privacy (exact, private), study and coefficient.
    """
    from wardstar.simulation.runner import simulate

    variables: dict[str, Any] = {name: {"range": bounds} for name, bounds in RANGES.items() if bounds != (0, 1)}
    variables |= {name: {"levels": [0, 1]} for name in ("male", "smoker", "y")}
    params = {"family": "binomial", "formula": "y ~ " + " + ".join(RANGES)}
    widths, fits = np.empty((2, 2, study_count, len(TRUE_COEFFICIENTS)))
    for seed in range(study_count):
        table = np.column_stack(generate_study(seed))
        sites = [dict(zip([*RANGES, "y"], rows.T, strict=True)) for rows in np.array_split(table, 4)]
        for privacy_index, privacy in enumerate(["exact", {"epsilon": 1, "delta": 1e-6, "noise_by": noise_by}]):
            analysis = {"method": "glm", "variables": variables, "params": params, "privacy": privacy}
            coefficients = simulate(analysis, sites, seed=seed).result["coefficients"].values()
            intercept, *slopes = (coefficient["estimate"] for coefficient in coefficients)
            widths[privacy_index, seed] = [np.ptp(coefficient["interval"]) for coefficient in coefficients]
            fits[privacy_index, seed] = standardise_coefficients(intercept, np.array(slopes))
    return np.median(widths[1] / widths[0], axis=0), fits


def fit_diffprivlib(study_count: int) -> Any:
    """Return diffprivlib's coefficients, indexed by penalty, study and coefficient. Runs under `--peer`."""
    from diffprivlib.models import LogisticRegression

    low, high = np.transpose(list(RANGES.values()))
    centre, radius = (low + high) / 2, (high - low) / 2
    fits = np.empty((len(PENALTIES), study_count, len(TRUE_COEFFICIENTS)))
    for seed in range(study_count):
        x, y = generate_study(seed)
        for penalty_index, penalty in enumerate(PENALTIES):
            model = LogisticRegression(epsilon=1, data_norm=len(RANGES) ** 0.5, C=penalty, random_state=seed)
            slopes = model.fit((x - centre) / radius, y).coef_[0] / radius
            fits[penalty_index, seed] = standardise_coefficients(model.intercept_[0] - centre @ slopes, slopes)
    return fits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=500)
    parser.add_argument("--peer", help="a Python interpreter that has diffprivlib")
    parser.add_argument("--as-peer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        np.save(options.as_peer, fit_diffprivlib(options.studies))
        return 0

    results = {noise_by: measure_accuracy(options.studies, noise_by) for noise_by in ("hub", "sites")}
    ratios, (exact, private) = results["hub"]

    def report_errors(name: str, fits: Any) -> Any:
        errors = np.median(np.linalg.norm([fits - TRUE_COEFFICIENTS, fits - exact], axis=2), axis=1)
        print(f"{name:<26}{errors[0]:>16.3f}{errors[1]:>20.3f}")
        return errors

    for noise_by, (widths, _) in results.items():
        print(f"Widths over the exact ones, noise by {noise_by}: {widths.round(2)}")
    print(f"{'':<26}{'from the truth':>16}{'from the exact fit':>20}")
    report_errors("exact", exact)
    wardstar_errors = report_errors("Wardstar, noise by hub", private)
    report_errors("Wardstar, noise by sites", results["sites"][1][1])
    is_target_missed = ratios.max() > 2
    if options.peer:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "fits.npy"
            subprocess.run([options.peer, __file__, f"--studies={options.studies}", f"--as-peer={path}"], check=True)
            peer_errors = {
                penalty: report_errors(f"diffprivlib, C = {penalty:g}", fits)
                for penalty, fits in zip(PENALTIES, np.load(path), strict=True)
            }
        is_target_missed |= np.any(wardstar_errors > peer_errors[1] / 2)
    return int(is_target_missed)


if __name__ == "__main__":
    sys.exit(main())
