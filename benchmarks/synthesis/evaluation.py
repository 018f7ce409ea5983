"""The datasets, partitions, workloads and metrics that all synthesis benchmarks share.

A dataset is a table of integer codes, as in the FLAIM paper. Its bins and levels are derived from the data, which a
real analysis must not do; the benchmarks treat them as public.
"""

import io
import json
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans

from wardstar.engine.in_memory import build_simulated_federation
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.outcome import Outcome
from wardstar.simulation.local_sites import LocalSites
from wardstar.spec.loading import read_analysis
from wardstar.splitting import split
from wardstar_methods.synthesis.synthesize import MODEL_FILE
from wardstar_methods.synthesis.synthesizer import Synthesizer

DATA_DIRECTORY = Path(__file__).parents[3] / "shared/data/tabular"
FILE_STEMS = {
    "adult": "adult",
    "magic": "magic",
    "mushroom": "mushroom",
    "nursery": "nursery",
    "diabetes": "diabetes130",
    "covtype": "covtype-93k",
    "credit": "credit-binned32",
}
BIN_COUNT = 32


@dataclass(frozen=True)
class Dataset:
    """Training and test rows, each column's number of levels, and the marginals to evaluate."""

    train: pd.DataFrame
    test: pd.DataFrame
    sizes: dict[str, int]
    workload: list[tuple[str, ...]]
    """64 triples of column names."""

    @property
    def candidates(self):
        """Every non-empty subset of a workload triple. The paper averages its error over these."""
        return sorted(
            {subset for triple in self.workload for size in (1, 2, 3) for subset in combinations(triple, size)}
        )


@dataclass(frozen=True)
class SynthesisRun:
    """The outputs and CPU time of one `synthesize` analysis."""

    outcome: Outcome
    synthesizer: Synthesizer
    rows: pd.DataFrame
    seconds: float
    """CPU time of all parties, from the sites' tables to the written rows, excluding the HTML report."""


@cache
def load_dataset(name):
    """Load dataset `name`, with 90% of its rows for training and 10% held out."""
    frame = pd.read_csv(DATA_DIRECTORY / f"{FILE_STEMS[name]}.csv.gz", keep_default_na=False, low_memory=False)
    frame = frame.rename(columns=str.casefold)
    if name == "adult":
        sizes = {column.casefold(): size for column, size in _read_json("adult-domain").items()}
        is_test = np.isin(frame.index, _read_json("adult-test-rows"))
        triples = [[column.casefold() for column in triple] for triple in _read_json("adult-workload-64x3way")]
    else:
        if name == "diabetes":  # Keep one visit per patient, so that the privacy unit is a row here too.
            frame = frame.sample(frac=1, random_state=0).drop_duplicates("patient_nbr")
            frame = frame.drop(columns=["encounter_id", "patient_nbr"])
        frame = frame.apply(_encode_column).reset_index(drop=True)
        sizes = {column: int(max_code) + 1 for column, max_code in frame.max().items()}
        rng = np.random.default_rng(0)
        is_test = rng.permutation(len(frame)) < len(frame) // 10
        all_triples = list(combinations(frame.columns, 3))
        triples = [all_triples[index] for index in rng.choice(len(all_triples), 64, replace=False)]
    workload = [tuple(column for column in sizes if column in triple) for triple in triples]
    return Dataset(frame[~is_test], frame[is_test], sizes, workload)


@cache
def partition_dataset(name, site_count, by="codes", **options):
    """Split the training rows into `site_count` sites, by k-means on the codes or by a `wardstar.splitting.split` rule.

    The paper clusters a UMAP embedding of the codes, in which columns with many levels dominate, as they do here.
    The rule `clusters` standardises the codes first, which skews the sites much more.
    """
    train = load_dataset(name).train
    if by != "codes":
        return split(train, site_count, by=by, **options)
    clusters = KMeans(site_count, n_init=1, random_state=0).fit_predict(train.to_numpy(float))
    return {f"site-{cluster:03}": rows for cluster, rows in train.groupby(clusters)}


def synthesize_dataset(data, sites, epsilon, delta, seed, noise_by="hub", **params):
    """Run `synthesize` over `sites`, with the variables, workload and row count of `data`."""
    variables = {column: {"levels": list(range(size))} for column, size in data.sizes.items()}
    defaults = {"workload": data.workload, "rows": len(data.train)}
    return run_synthesis(
        variables, sites, {"epsilon": epsilon, "delta": delta, "noise_by": noise_by}, defaults | params, seed
    )


def run_synthesis(variables, sites, privacy, params, seed, **fields):
    """Run a `synthesize` analysis in this process, and return a `SynthesisRun`."""
    params = params | {"format": "parquet"}
    analysis = {"method": "synthesize", "variables": variables, "params": params, "privacy": privacy} | fields
    start = time.process_time()
    validated = ValidatedAnalysis.validate_analysis(read_analysis(analysis, sites=list(sites)))
    outcome, files = build_simulated_federation(
        validated, LocalSites(sites).load_cohorts(validated)[0], seed=seed
    ).run()
    seconds = time.process_time() - start
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, MODEL_FILE)).write_bytes(files[MODEL_FILE])
        return SynthesisRun(
            outcome, Synthesizer.load(path), pd.read_parquet(io.BytesIO(files["synthetic.parquet"])), seconds
        )


def compute_marginal(data, rows, columns):
    """Return the marginal distribution of `rows` over `columns`."""
    shape = [data.sizes[column] for column in columns]
    cells = np.ravel_multi_index([rows[column].to_numpy(int) for column in columns], shape)
    return np.bincount(cells, minlength=np.prod(shape)).reshape(shape) / len(rows)


def compute_mean_error(data, estimate_marginal, marginals=None):
    """Return the mean L1 distance, from 0 to 2, between estimated and training marginals.

    `marginals` defaults to the workload.
    """
    errors = [
        np.abs(estimate_marginal(columns) - compute_marginal(data, data.train, columns)).sum()
        for columns in marginals or data.workload
    ]
    return float(np.mean(errors))


def compute_rows_error(data, rows, marginals=None):
    """Return the mean marginal error of the synthetic `rows`."""
    rows = to_codes(data, rows)
    return compute_mean_error(data, lambda columns: compute_marginal(data, rows, columns), marginals)


def compute_model_error(data, synthesizer, marginals=None):
    """Return the mean marginal error of the model in `synthesizer`, which has no sampling error."""

    def estimate_marginal(columns):
        scope = tuple(map(list(data.sizes).index, columns))
        table = synthesizer.model.compute_marginal(scope)
        for axis, column_index in enumerate(scope):
            bins, weights = _get_bins_and_weights(synthesizer.columns[column_index])
            table = np.moveaxis(np.moveaxis(table, axis, -1)[..., bins] * weights, -1, axis)
        return table

    return compute_mean_error(data, estimate_marginal, marginals)


def compute_nll(data, synthesizer):
    """Return the mean negative log-likelihood of the held-out rows, in nats."""
    codes, within_bin_log_likelihood = [], 0.0
    for column in synthesizer.columns:
        bins, weights = _get_bins_and_weights(column)
        codes.append(bins[data.test[column.name]])
        within_bin_log_likelihood += np.log(weights[data.test[column.name]])
    return float(-(synthesizer.model.compute_log_likelihood(np.column_stack(codes)) + within_bin_log_likelihood).mean())


def _get_bins_and_weights(column):
    return np.array(column.bins[: len(column.levels)]), np.array(column.weights[: len(column.levels)])


def to_codes(data, rows):
    """Convert synthetic `rows` to codes. Missing values and unknown levels, which noise can produce, become 0."""
    return rows[list(data.sizes)].apply(pd.to_numeric, errors="coerce").fillna(0)


def _read_json(name):
    return json.loads((DATA_DIRECTORY / f"{name}.json").read_text())


def _encode_column(column):
    if column.name.startswith("hillshade"):
        return column
    if pd.api.types.is_numeric_dtype(column) and column.nunique() > BIN_COUNT:
        return pd.cut(column, BIN_COUNT, labels=False)
    return pd.Series(pd.factorize(column, sort=True)[0], column.index)
