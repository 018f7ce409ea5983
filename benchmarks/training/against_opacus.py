"""Time private training on Diabetes-130 against Opacus, with the same steps, sample rate, clip and learning rate.

Wardstar's time covers all of `simulate`, in one process and from data frames: encoding, feature statistics, masking,
the training history and the test evaluation. Opacus starts from standardised arrays.
"""

import sys
from dataclasses import replace

import cases
import opacus  # noqa: F401  Imported here, so that the import is not timed.
from central import train_with_opacus
from harness import reporting
from harness.system import measure_medians, time_call

from wardstar import simulate


def compare_with_opacus(case):
    """Time Wardstar and two configurations of Opacus on `case`, and print the results."""
    _ = case.arrays  # Fills the cache, so that the preprocessing for Opacus is not timed.
    hidden_widths = (32,) if case.model == "mlp" else ()
    settings = simulate(case.build_analysis(3), [case.frame]).result["settings"]
    hyperparameters = (settings[name] for name in ("rounds", "sample_rate", "clip", "learning_rate"))
    opacus_arguments = [case, 3, *hyperparameters, hidden_widths]
    wardstar_seconds, ghost_seconds = measure_medians(
        3,
        lambda: time_call(lambda: simulate(case.build_analysis(3), [case.frame])),
        lambda: time_call(lambda: train_with_opacus(*opacus_arguments, mode="ghost")),
    )
    workload = f"Private training of `{case.model}`"
    loader_seconds = time_call(lambda: train_with_opacus(*opacus_arguments, use_data_loader=True))
    reporting.report_speedup(workload, wardstar_seconds, "Opacus as in its manual", loader_seconds, 2)
    reporting.report_speedup(
        workload, wardstar_seconds, "Opacus with ghost clipping and no DataLoader", ghost_seconds, 2
    )


if __name__ == "__main__":
    for model in sys.argv[1:] or ("logistic", "mlp"):
        compare_with_opacus(replace(cases.load_diabetes(), model=model))
