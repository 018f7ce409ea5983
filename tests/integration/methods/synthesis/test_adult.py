"""Check the main claims of the synthesis benchmarks on the Adult data, for one seed."""

import importlib.util

import pytest

from support import requirements


@pytest.fixture(scope="module")
def evaluation():
    requirements.require_shared_path("data/tabular/adult.csv.gz")
    spec = importlib.util.spec_from_file_location(
        "evaluation", requirements.REPOSITORY_ROOT / "benchmarks/synthesis/evaluation.py"
    )
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_aim_meets_error_target_and_scout_is_close(evaluation):
    data, sites = evaluation.load_dataset("adult"), evaluation.partition_dataset("adult", 10)
    aim = evaluation.synthesize_dataset(data, evaluation.partition_dataset("adult", 1), 1, 1e-9, 0, algorithm="aim")
    scout, flaim = (
        evaluation.synthesize_dataset(data, sites, 1, 1e-9, 0, "sites", algorithm=algorithm)
        for algorithm in (None, "flaim")
    )
    aim_error, scout_error, flaim_error = (
        evaluation.compute_model_error(data, run.synthesizer) for run in (aim, scout, flaim)
    )
    assert aim_error <= 0.18
    assert evaluation.compute_rows_error(data, aim.rows) <= 0.19
    assert scout_error <= min(1.15 * aim_error, 0.8 * flaim_error)
