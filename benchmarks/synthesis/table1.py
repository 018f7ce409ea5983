"""The FLAIM paper's Table 1: the NLL of held-out rows, for FLAIM and its baselines."""

import published
import sweep

IS_FEDERATED_BY_GAN = {"Fed DP-CTGAN": True, "DP-CTGAN": False}
SWEPT_ALGORITHMS = {"FLAIM (Random)": "flaim-random", "NaiveFLAIM": "flaim-naive", "AugFLAIM (Private)": "flaim"}
FIXED_PARAMS = {
    "FedNaiveBayes": {"algorithm": "naive-bayes", "noise_by": "sites"},
    "AIM": {"algorithm": "aim"},
    "scout": {"algorithm": "scout", "noise_by": "sites"},
}
GAN_NOTE = (
    "* Trained for {:g} epochs. The NLL is a kernel estimate on integer codes: it cannot be compared with the other "
    "rows, nor with the published figure, whose kernel width and tuning are unknown. The error can be compared."
)
NOTES = [
    "The paper does not say which T it reports. Ours is the T with the best held-out NLL; that choice is not private.",
    "Error is the mean L1 distance, from 0 to 2, over every subset of the 64 triples. None is published.",
]


def measure_method(runner, dataset, method):
    """Return the results of `method` on `dataset`: one for each number of rounds, if the method is swept."""
    if method in IS_FEDERATED_BY_GAN:
        return [runner.run_gan(dataset, method, IS_FEDERATED_BY_GAN[method])]
    if method in SWEPT_ALGORITHMS:
        return runner.run_round_sweep(dataset, method, algorithm=SWEPT_ALGORITHMS[method], noise_by="sites")
    return [runner.run_method(dataset, method, **FIXED_PARAMS[method])]


def generate_rows(options):
    """Yield, for each dataset and method, the result with the lowest NLL."""
    runner = sweep.Sweep(options)
    for dataset in options.datasets:
        for method in options.methods:
            if best := min(measure_method(runner, dataset, method), key=lambda row: row["NLL"], default=None):
                yield (
                    {"dataset": dataset, "method": method + " *" * (method in IS_FEDERATED_BY_GAN)}
                    | {name: best[name] for name in ("T", "error", "NLL", "NLL sd")}
                    | {"published NLL": published.get_nll(method, dataset, options.epsilon)}
                )


if __name__ == "__main__":
    methods = [*published.NLL, "scout"]
    parser = sweep.build_parser(__doc__, list(published.NLL["AIM"]), [2, 4, 8, 10, 16, 32, 64, 100, "adaptive"])
    parser.add_argument(
        "--methods", nargs="+", choices=methods, default=methods, metavar="NAME", help="Methods to run."
    )
    parser.add_argument(
        "--epochs", type=sweep.make_positive_type(float), default=50.0, help="Training epochs of both GANs."
    )
    options = parser.parse_args()
    notes = [GAN_NOTE.format(options.epochs)] if IS_FEDERATED_BY_GAN.keys() & set(options.methods) else []
    sweep.print_table(
        __doc__, options, generate_rows(options), [*notes, *NOTES, *published.get_nll_caveats(options.datasets)]
    )
