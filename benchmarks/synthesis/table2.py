"""The FLAIM paper's Table 2: DistAIM against AugFLAIM (Private), each at the T with its lowest error."""

import published
import sweep

METHODS = {
    "FLAIM": {"algorithm": "flaim", "noise_by": "sites"},
    "DistAIM": {"algorithm": "distaim", "noise_by": "hub"},
}
NOTES = [
    "T and bandwidth are compared as DistAIM / FLAIM; error and NLL as 1 − DistAIM / FLAIM. The slides print all four "
    "with ×, but an NLL ratio of 0.1 is impossible on Adult, so we read the last two as reductions.",
    "Bandwidth cannot be compared. Ours is the kB of questions and answers, per client that was asked anything. The "
    "paper's is a formula, in which a DistAIM client shares its tables once; ours sends masked tables every round.",
    "The slides do not say whether ε is 1 or 5. A best T at an end of the sweep only bounds the true one.",
]


def generate_rows(options):
    """Yield a table row for each dataset and metric."""
    runner = sweep.Sweep(options)
    for dataset in options.datasets:
        flaim, distaim = (
            _select_best(runner.run_round_sweep(dataset, method, **params)) for method, params in METHODS.items()
        )
        for metric in ("T", "bandwidth", "error", "NLL"):
            ratio = distaim[metric] / flaim[metric]
            yield {
                "dataset": dataset,
                "measure": metric,
                "FLAIM": flaim[metric],
                "DistAIM": distaim[metric],
                "compared": ratio if metric in ("T", "bandwidth") else 1 - ratio,
                "published": published.OVERHEAD.get(dataset, {}).get(metric),
            }


def _select_best(results):
    best = min(results, key=lambda row: row["error"])
    return best | {"bandwidth": best["kB received"] + best["kB sent"]}


if __name__ == "__main__":
    parser = sweep.build_parser(__doc__, list(published.OVERHEAD), [2, 4, 8, 10, 16, 32, 64, 96, 128, 160, 192])
    options = parser.parse_args()
    if "adaptive" in options.rounds:
        parser.error("--rounds must be integers, because this table compares round counts")
    sweep.print_table(__doc__, options, generate_rows(options), NOTES)
