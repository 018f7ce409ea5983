"""The FLAIM paper's ablation: the effect of the skew correction and of each other component of AugFLAIM."""

import published
import sweep

VARIANTS = {
    "NaiveFLAIM": {"algorithm": "flaim-naive"},
    "NaiveFLAIM, weights by size": {"algorithm": "flaim-naive", "weighting": "size"},
    "AugFLAIM (Oracle)": {"algorithm": "flaim-oracle"},
    "AugFLAIM (Private)": {"algorithm": "flaim"},
    "AugFLAIM (Private), equal weights": {"algorithm": "flaim", "weighting": "equal"},
    "AugFLAIM (Private), no combine": {"algorithm": "flaim", "combine": False},
    "AugFLAIM (Private), no filter": {"algorithm": "flaim", "filter": False},
}
NOTES = [
    "The slides give the ablation as a plot for Credit, with no figures. Those shown are Table 1's, at an unknown T.",
    "The Oracle is not private. It needs a trusted hub, so the hub adds the noise in every row, unlike in Table 1.",
]


def generate_rows(options):
    """Yield a table row for each dataset, variant and number of rounds."""
    runner = sweep.Sweep(options)
    for dataset in options.datasets:
        for method, params in VARIANTS.items():
            for row in runner.run_round_sweep(dataset, method, **params, noise_by="hub"):
                measured = {name: row[name] for name in ("dataset", "method", "T", "error", "NLL", "NLL sd")}
                yield measured | {"published NLL": published.get_nll(method, dataset, options.epsilon)}


if __name__ == "__main__":
    options = sweep.build_parser(__doc__, ["adult", "credit"], [10]).parse_args()
    sweep.print_table(__doc__, options, generate_rows(options), [*NOTES, *published.get_nll_caveats(options.datasets)])
