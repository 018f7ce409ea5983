import inspect
import pickle
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import flame.star
from flame.star import StarAggregator, StarAnalyzer, StarLocalDPModel, StarModel, StarModelTester
from support import requirements
from wardstar.errors import InvalidInputError, ScriptError


class IdentityAnalyzer(StarAnalyzer):
    def analysis_method(self, data, aggregator_results):
        return data


class SumAggregator(StarAggregator):
    def aggregation_method(self, analysis_results):
        return sum(analysis_results)


class AccumulatingAnalyzer(StarAnalyzer):
    def analysis_method(self, data, aggregator_results):
        return data + (aggregator_results or 0)


class ThreeRoundAggregator(SumAggregator):
    def has_converged(self, result, last_result):
        return self.num_iterations >= 2


def run_with_constant_result(value, **options):
    class ConstantAggregator(StarAggregator):
        def aggregation_method(self, analysis_results):
            return value

    return StarModelTester([0], IdentityAnalyzer, ConstantAggregator, "s3", **options).result


def test_the_published_script_runs_unchanged():
    completed = subprocess.run(
        [sys.executable, requirements.require_shared_path("seeds/star_dp_script.py")], capture_output=True, text=True
    )
    assert re.findall(r"MyAggregator result \(.*\): (.*)", completed.stdout) == [
        "4.5",
        "9.5",
        "14.5",
        "19.5",
        "24.5",
        "29.5",
    ]
    assert 0 < abs(float(re.search(r"Final result: (.*)", completed.stdout)[1]) - 29.5) < 20
    assert "A real federation noises every round" in completed.stderr


def test_only_the_last_result_is_noised_and_the_noise_is_laplace():
    options = {"simple_analysis": False, "epsilon": 2, "sensitivity": 1}
    results = [
        StarModelTester([1, 2], AccumulatingAnalyzer, ThreeRoundAggregator, "s3", **options).result for _ in range(400)
    ]
    assert stats.kstest(results, stats.laplace(21, 0.5).cdf).pvalue > 1e-5


def test_exported_names_and_parameters_match_flame():
    def get_positional_names(model):
        return " ".join(
            parameter.name
            for parameter in inspect.signature(model).parameters.values()
            if parameter.kind != parameter.KEYWORD_ONLY
        )

    shared_parameters = "query simple_analysis output_type multiple_results filename stream_log_level"
    shared_parameters += " analyzer_kwargs aggregator_kwargs load_checkpoint"
    assert len(flame.star.__all__) == 5
    assert (
        get_positional_names(StarModel)
        == f"analyzer aggregator data_type {shared_parameters} checkpoint_filter test_mode test_kwargs"
    )
    assert get_positional_names(StarLocalDPModel) == get_positional_names(StarModel).replace(
        "test_mode", "epsilon sensitivity test_mode"
    )
    assert get_positional_names(StarModelTester) == (
        f"data_splits analyzer aggregator data_type node_roles {shared_parameters} "
        "local_storage_dir epsilon sensitivity"
        " result_filepath"
    )


def test_hooks_receive_the_same_arguments_as_in_flame():
    hook_calls = []

    class Analyzer(StarAnalyzer):
        def __init__(self, flame, factor):
            super().__init__(flame)
            self.factor = factor

        def analysis_method(self, data, aggregator_results):
            assert (self.role, self.id, len(self.partner_node_ids)) == ("default", self.flame.get_id(), 2)
            assert self.flame.get_aggregator_id() in self.partner_node_ids
            self.factor += 1
            return (self.num_iterations, aggregator_results, data * self.factor)

    class Aggregator(StarAggregator):
        def aggregation_method(self, analysis_results):
            hook_calls.append(analysis_results)
            return sum(value for _, _, value in analysis_results)

        def has_converged(self, result, last_result):
            hook_calls.append((self.num_iterations, result, last_result, self.latest_result))
            return True

    StarModelTester([1, 2], Analyzer, Aggregator, "s3", simple_analysis=False, analyzer_kwargs={"factor": 9})
    assert hook_calls == [
        [(0, None, 10), (0, None, 20)],
        (0, 30, None, None),
        [(1, 30, 11), (1, 30, 22)],
        (1, 33, 30, 30),
    ]


def test_the_older_has_converged_gets_its_third_argument():
    class LegacyAggregator(SumAggregator):
        def has_converged(self, result, last_result, num_iterations):
            return num_iterations >= 2

    class OptionalParameterAggregator(SumAggregator):
        def has_converged(self, result, last_result, threshold=21):
            return result >= threshold

    for aggregator in (LegacyAggregator, OptionalParameterAggregator):
        assert StarModelTester([1, 2], AccumulatingAnalyzer, aggregator, "s3", simple_analysis=False).result == 21


def test_every_number_is_noised_regardless_of_convergence():
    frame = pd.DataFrame({"n": pd.array([1, 2], "Int64"), "flag": True}, index=["a", "b"])
    exact = {"n": 1, "list": [2.0, (np.float64(3), True)], "array": np.arange(4).reshape(2, 2), "frame": frame}
    noisy = run_with_constant_result(exact, epsilon=1, sensitivity=0.01)
    flat = [noisy["n"], noisy["list"][0], *noisy["list"][1], *noisy["array"].ravel(), *noisy["frame"].n[["a", "b"]]]
    errors = np.abs(np.array(flat) - [1, 2, 3, 1, 0, 1, 2, 3, 1, 2])
    assert 0 < errors.min() < errors.max() < 0.3
    assert len(set(errors)) == len(errors)


@pytest.mark.parametrize("value", ["text", {"n": 1, "note": "text"}, None, b"1", [np.nan], np.array(["a"]), 10**400])
def test_a_result_that_cannot_be_noised_is_not_released(value, capsys):
    with pytest.raises(ScriptError, match="nothing is released"):
        run_with_constant_result(value, epsilon=1, sensitivity=1)
    assert "Final result" not in capsys.readouterr().out


@pytest.mark.parametrize("invalid_value", [None, 0, -1, float("nan"), float("inf")])
def test_privacy_parameters_fail_closed(invalid_value):
    for options in ({"epsilon": invalid_value, "sensitivity": 1}, {"epsilon": 1, "sensitivity": invalid_value}):
        with pytest.raises(InvalidInputError, match=r"epsilon|sensitivity"):
            run_with_constant_result(1, **options)


def test_users_exceptions_are_raised():
    with pytest.raises(TypeError, match="unsupported operand"):
        StarModelTester([1, "two"], IdentityAnalyzer, SumAggregator, "s3")
    with pytest.raises(ScriptError, match="extends StarAnalyzer"):
        StarModelTester([1], SumAggregator, IdentityAnalyzer, "s3")
    with pytest.raises(ScriptError, match="cannot be sent"):
        StarModelTester([object()], IdentityAnalyzer, SumAggregator, "s3")


def test_a_loop_that_never_converges_stops_at_the_limit(capsys):
    assert StarModelTester([1], AccumulatingAnalyzer, SumAggregator, "s3", simple_analysis=False).result == 1000
    assert "had not converged" in capsys.readouterr().err


def test_in_place_array_mutation_does_not_affect_other_parties():
    class MutatingAnalyzer(StarAnalyzer):
        def analysis_method(self, data, aggregator_results):
            weights = np.zeros(2) if aggregator_results is None else aggregator_results
            weights += data
            return weights

    assert StarModelTester(
        [1, 2], MutatingAnalyzer, ThreeRoundAggregator, "s3", simple_analysis=False
    ).result.tolist() == [21, 21]


def test_results_are_printed_or_written(tmp_path, capsys):
    run_with_constant_result((29.5, 1), multiple_results=True)
    assert capsys.readouterr().out == "Final result_1: 29.5\nFinal result_2: 1\n"

    run_with_constant_result((np.arange(2000), 1), multiple_results=True, filename=str(tmp_path / "out.txt"))
    assert "..." not in (tmp_path / "out_1.txt").read_text()
    assert (tmp_path / "out_2.txt").read_text() == "1"

    names = [tmp_path / "new" / name for name in ("a.png", "b.pkl")]
    run_with_constant_result(
        [b"\x89PNG", {"a": 1}], multiple_results=True, output_type=["bytes", "pickle"], result_filepath=names
    )
    assert (names[0].read_bytes(), pickle.loads(names[1].read_bytes())) == (b"\x89PNG", {"a": 1})

    run_with_constant_result(5, multiple_results=True)
    assert "kept as one" in capsys.readouterr().err


def test_run_resumes_from_a_checkpoint(tmp_path):
    class CheckpointingAnalyzer(AccumulatingAnalyzer):
        def should_checkpoint(self):
            return True

    class CheckpointingAggregator(ThreeRoundAggregator):
        def should_checkpoint(self):
            return True

    def run_tester(splits, **options):
        return StarModelTester(
            splits,
            CheckpointingAnalyzer,
            CheckpointingAggregator,
            "s3",
            simple_analysis=False,
            local_storage_dir=tmp_path,
            **options,
        ).result

    assert run_tester([1, 2]) == 21
    assert run_tester([100, 200], load_checkpoint=2) == 300 + 2 * 9
    with pytest.raises(ScriptError, match="no checkpoint 7"):
        run_tester([1, 2], load_checkpoint=7)


def test_intermediate_data_is_local_to_its_node():
    class SavingAnalyzer(StarAnalyzer):
        def analysis_method(self, data, aggregator_results):
            saved = self.flame.save_intermediate_data(data + self.num_iterations, location="local", tag="a/b")
            assert self.flame.get_intermediate_data("local", id=saved["id"]) == data + self.num_iterations
            assert self.flame.get_local_tags() == ["a/b"]
            return sum(self.flame.get_intermediate_data("local", tag="a/b"))

    assert (
        StarModelTester([10, 100], SavingAnalyzer, ThreeRoundAggregator, "s3", simple_analysis=False).result == 33 + 303
    )


def test_query_filters_a_list_of_source_dicts():
    class FirstResultAggregator(StarAggregator):
        def aggregation_method(self, analysis_results):
            return analysis_results[0]

    split = [{"a.csv": b"1", "b.csv": b"2"}, {"c.csv": b"3"}]
    assert StarModelTester([split], IdentityAnalyzer, FirstResultAggregator, "s3", query="a.csv").result == [
        {"a.csv": b"1"}
    ]
    assert StarModelTester([split], IdentityAnalyzer, FirstResultAggregator, "s3", query=[]).result == split


def test_model_in_test_mode_runs_locally():
    assert (
        StarModel(IdentityAnalyzer, SumAggregator, "s3", test_mode=True, test_kwargs={"data_splits": [1, 2]}).result
        == 3
    )
