"""Time a million samples from the discrete Gaussian that nodes and hubs use, against OpenDP's sampler."""

from harness import reporting
from harness.system import measure_medians, time_call

from wardstar.privacy.noise import SecureNoise, sample_opendp_gaussian

SAMPLE_COUNT, SIGMA = 1_000_000, 5000.0

if __name__ == "__main__":
    sample_opendp_gaussian(SIGMA, 1)  # Keeps OpenDP's import out of the timing.
    (wardstar_seconds,) = measure_medians(
        9, lambda: time_call(lambda: SecureNoise().sample_gaussian(SIGMA, SAMPLE_COUNT))
    )
    opendp_seconds = time_call(lambda: sample_opendp_gaussian(SIGMA, SAMPLE_COUNT))
    reporting.report_speedup(f"Noising {SAMPLE_COUNT:,} values", wardstar_seconds, "OpenDP", opendp_seconds, 50)
