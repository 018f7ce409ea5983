from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import requirements
from wardstar_methods.synthesis.pgm.estimation import Measurement, fit_model, merge_measurements
from wardstar_methods.synthesis.pgm.junction_tree import JunctionTree
from wardstar_methods.synthesis.pgm.model import IMPOSSIBLE_POTENTIAL, GraphicalModel
from wardstar_methods.synthesis.pgm.sampling import sample_codes


@st.composite
def generate_models(draw, scales=(1, 1000)):
    sizes = tuple(draw(st.lists(st.integers(1, 4), min_size=1, max_size=7)))
    scopes = draw(st.lists(st.sets(st.sampled_from(range(len(sizes))), min_size=1, max_size=3), max_size=9))
    rng, scale = np.random.default_rng(draw(st.integers(0, 99))), draw(st.sampled_from(scales))
    return GraphicalModel(
        sizes, {tuple(sorted(s)): rng.normal(0, scale, [sizes[a] for a in sorted(s)]) for s in scopes}
    )


def compute_log_joint(model):
    """Return the log-probability of every possible row, by brute force."""
    grid = np.indices(model.sizes)
    logs = sum((table[tuple(grid[list(scope)])] for scope, table in model.potentials.items()), np.zeros(model.sizes))
    return logs - np.logaddexp.reduce(logs.ravel())


def project_joint(joint, scope):
    return joint.sum(axis=tuple(set(range(joint.ndim)) - set(scope)))


def count_codes(codes, sizes):
    return np.bincount(np.ravel_multi_index(codes, sizes), minlength=np.prod(sizes)).reshape(sizes)


@given(generate_models())
def test_inference_equals_brute_force(model):
    logs = compute_log_joint(model)
    for scope in (scope for size in (1, 2, 3, 4) for scope in combinations(range(logs.ndim), size)):
        np.testing.assert_allclose(model.compute_marginal(scope), project_joint(np.exp(logs), scope), atol=1e-10)
    np.testing.assert_allclose(model.compute_log_likelihood(np.argwhere(np.ones(model.sizes))), logs.ravel(), atol=1e-8)


@given(generate_models())
def test_cliques_are_maximal_and_size_check_matches_rebuilt_tree(model):
    cliques = [set(clique.scope) for clique in model.tree.cliques]
    assert not any(a <= b or b <= a for a, b in combinations(cliques, 2))
    for pair in combinations(range(len(model.sizes)), 2):
        cells = JunctionTree(model.sizes, [*model.potentials, pair]).cell_count
        assert model.tree.can_add_marginal(pair, cells)
        assert model.tree.can_add_marginal(pair, cells - 1) == (cells <= model.tree.cell_count)


@given(generate_models(scales=[1]))
def test_samples_match_pairwise_marginals_across_cliques(model):
    row_count = 4000
    proportions = count_codes(sample_codes(model, row_count, np.random.default_rng(0)), model.sizes) / row_count
    joint = np.exp(compute_log_joint(model))
    for pair in combinations(range(joint.ndim), 2):
        np.testing.assert_allclose(project_joint(proportions, pair), project_joint(joint, pair), atol=0.02)


def test_many_independent_columns_get_exact_counts_and_no_false_correlation():
    columns = np.array(sample_codes(GraphicalModel((2,) * 40, {}), 4000, np.random.default_rng(0)))
    assert (columns.sum(axis=1) == 2000).all()
    assert np.abs(np.corrcoef(columns) - np.eye(40)).max() < 0.07


def make_noisy_cycle(total=5000, deviations=(10, 20, 40, 20, 10)):
    rng, sizes, scopes = np.random.default_rng(0), (3, 4, 2, 5), [(0, 1), (1, 2), (2, 3), (0, 3), (1,)]
    joint = rng.dirichlet(np.full(120, 2.0)).reshape(sizes) * total
    tables = [project_joint(joint, scope) for scope in scopes]
    return sizes, [
        Measurement(scope, rng.normal(table, deviation), np.full(table.shape, deviation**2.0))
        for scope, table, deviation in zip(scopes, tables, deviations, strict=True)
    ]


@pytest.mark.filterwarnings("ignore:JAX")
def test_without_shrinkage_estimation_agrees_with_mbi():
    mbi, (sizes, measurements) = requirements.require_module("mbi"), make_noisy_cycle()
    mbi_model = mbi.estimation.MirrorDescent().estimate(
        mbi.Domain(range(4), sizes),
        [
            mbi.LinearMeasurement(measurement.counts.ravel(), measurement.scope, measurement.noise_sd)
            for measurement in measurements
        ],
        known_total=5000,
        iters=3000,
    )
    model = fit_model(sizes, measurements, 5000, prior={}, iterations=1000, shrinkage=1e-3)
    fits = (
        lambda scope: 5000 * model.compute_marginal(scope),
        lambda scope: np.asarray(mbi_model.project(scope).values),
    )
    for scope in combinations(range(4), 2):
        np.testing.assert_allclose(fits[0](scope), fits[1](scope), rtol=0.01)
    loss, mbi_loss = (sum(((f(m.scope) - m.counts) ** 2 / m.variances).sum() for m in measurements) for f in fits)
    assert loss <= mbi_loss * 1.001


def test_warm_start_converges_faster_than_cold_start():
    sizes, measurements = make_noisy_cycle()

    def fit_tables(tables, iterations, start=None):
        return fit_model(sizes, tables, 5000, prior={}, iterations=iterations, start=start)

    best, earlier = fit_tables(measurements, 500).compute_marginal((0, 1)), fit_tables(measurements[:-1], 500)
    warm, cold = (
        np.abs(fit_tables(measurements, 2, start).compute_marginal((0, 1)) - best).sum() for start in (earlier, None)
    )
    assert warm < cold / 2


def test_repeats_merge_by_precision():
    first, second = (Measurement((0,), np.array([count]), np.array([v])) for count, v in ((10.0, 1.0), (20.0, 3.0)))
    (both,) = merge_measurements([first, second]).values()
    assert (both.counts[0], both.variances[0]) == (12.5, 0.75)


def test_impossible_cell_stays_empty_despite_measurement():
    measured = Measurement((0, 1), np.full((2, 2), 250.0), np.ones((2, 2)))
    model = fit_model(
        (2, 2), [measured], 1000, prior={(0, 1): np.array([[0, IMPOSSIBLE_POTENTIAL], [0, 0]])}, iterations=100
    )
    np.testing.assert_allclose(model.compute_marginal((0, 1)), [[1 / 3, 0], [1 / 3, 1 / 3]], atol=1e-3)
    assert count_codes(sample_codes(model, 10_000, np.random.default_rng(0)), (2, 2))[0, 1] == 0
