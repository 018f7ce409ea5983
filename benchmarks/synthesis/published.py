"""Published results from the slides for FLAIM (Maddock, Cormode and Maple, KDD 2024, arXiv 2310.03447)."""

NLL_EPSILON = 5
NLL = {
    method: dict(zip(("adult", "credit", "covtype"), values, strict=True))
    for method, values in {
        "Fed DP-CTGAN": (37.1, 83.8, 62.7),
        "FedNaiveBayes": (25.33, 18.02, 44.9),
        "FLAIM (Random)": (83.9, 47.7, 58.4),
        "NaiveFLAIM": (29.4, 18, 45.4),
        "AugFLAIM (Private)": (20.87, 16.2, 41.6),
        "DP-CTGAN": (28.6, 27.6, 45.9),
        "AIM": (19.2, 15.57, 40.92),
    }.items()
}
"""Table 1."""

OVERHEAD = {
    dataset: dict(zip(("T", "bandwidth", "error", "NLL"), values, strict=True))
    for dataset, values in {
        "adult": (2, 1300, 0.58, 0.1),
        "magic": (3.2, 1643, 0.19, 0.15),
        "mushroom": (7, 7.5, 0.79, 0.4),
        "nursery": (20, 3.4, 0.89, 0.17),
    }.items()
}
"""Table 2: DistAIM against FLAIM."""

_NLL_CAVEATS = {
    "credit": "Credit cannot be compared, except by rank. At 32 bins, exact independent columns score 38.25, "
    "so the published 18.02 for FedNaiveBayes must come from other bins.",
    "covtype": "On Covtype, no published figure is better than exact independent columns (40.85, in-sample).",
}


def get_nll(method, dataset, epsilon):
    """Return the published NLL, or None if there is none for these arguments."""
    return NLL.get(method, {}).get(dataset) if epsilon == NLL_EPSILON else None


def get_nll_caveats(datasets):
    """Return the caveats on the published NLLs of `datasets`."""
    return [caveat for dataset, caveat in _NLL_CAVEATS.items() if dataset in datasets]
