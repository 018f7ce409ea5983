"""Simulations with a thousand sites, and with sites on an executor's workers."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from support import requirements
from support.federation import build_totals_analysis
from wardstar import simulate
from wardstar.errors import SiteRefusedError
from wardstar.privacy.secure_sum import select_mask_peers

SITES = [{"age": [float(number)] * 20} for number in range(40)]


def test_sum_over_a_thousand_sites_is_exact():
    outcome = simulate(build_totals_analysis(privacy="exact"), [{"age": [number % 100]} for number in range(1000)])
    assert (len(outcome.sites), outcome.result["totals"]) == (1000, [49_500])


@given(st.integers(2, 150), st.integers(0, 148), st.integers(1, 75))
def test_mask_graph_of_honest_sites_is_connected(site_count, colluder_count, gap):
    """The worst case for a ring is the removal of two runs of adjacent sites."""
    colluder_count, all_sites = min(colluder_count, site_count - 2), list(range(site_count))
    adjacency = np.zeros((site_count, site_count), bool)
    for site in all_sites:
        adjacency[site, select_mask_peers(site, all_sites, colluder_count)] = True
    honest = np.ones(site_count, bool)
    honest[: colluder_count // 2] = honest[colluder_count // 2 + gap : colluder_count + gap] = False
    assert (adjacency == adjacency.T).all() and not adjacency.diagonal().any()
    assert connected_components(adjacency[honest][:, honest])[0] == 1


@contextmanager
def start_dask_executor():
    distributed = requirements.require_module("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, cluster.get_client() as client:
        yield client.get_executor()


def start_process_pool():
    return ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))


@pytest.mark.parametrize(
    "start_executor",
    [lambda: ThreadPoolExecutor(3), start_process_pool, start_dask_executor],
    ids=["threads", "pool", "dask"],
)
def test_any_executor_gives_the_same_result_and_the_same_refusals(start_executor):
    analysis = build_totals_analysis(call="running", rounds=3)
    with start_executor() as executor:
        assert simulate(analysis, SITES, seed=3, executor=executor).result == simulate(analysis, SITES, seed=3).result
        with pytest.raises(SiteRefusedError, match="outside the bound"):
            out_of_bounds = build_totals_analysis(privacy="exact", call="local_sum") | {
                "variables": {"age": {"range": [0, 1e5]}}
            }
            simulate(out_of_bounds, [{"age": [1e5] * 20_000}, {"age": [1.0]}], executor=executor)
