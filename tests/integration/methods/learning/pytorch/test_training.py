"""Training of custom PyTorch models, and the handling of their tensors."""

import numpy as np
import pytest

from support import requirements
from support.learning_factories import make_patients, split_unevenly
from support.torch_harness import BATCH_NORM_MLP, MLP, build_standardized_inputs
from wardstar.errors import AnalysisFailedError
from wardstar_methods.learning import is_held_out, predict, steps

FRAME = make_patients(900, 1200)
SITES = split_unevenly(FRAME)
ADAM = "def optimizer(parameters, lr): return torch.optim.Adam(parameters, lr)\n"
ONE_STEP = {"rounds": 1, "batch_size": "full", "learning_rate": 0.5, "test_share": 0}


def test_one_full_batch_step_of_fedavg_is_central_descent(torch_harness, torch):
    torch_harness.train(MLP, SITES, **ONE_STEP)
    central = torch_harness.load_module(torch_harness.initial_state)
    logits = central(torch.tensor(build_standardized_inputs(FRAME)))[:, 0]
    torch.nn.BCEWithLogitsLoss()(logits, torch.tensor(FRAME.died.to_numpy()).float()).backward()
    for name, parameter in central.named_parameters():
        assert parameter.grad.abs().max() > 1e-3
        torch.testing.assert_close(torch_harness.final_state[name], parameter - 0.5 * parameter.grad, atol=2e-6, rtol=0)


@pytest.mark.parametrize("epsilon", [None, 20])
@pytest.mark.parametrize("algorithm", ["fedsgd", "fedavg", "fedprox", "fedavgm", "fedadam", "scaffold"])
def test_every_algorithm_learns(torch_harness, algorithm, epsilon):
    rounds = 30 if algorithm == "fedsgd" else 6
    outcome = torch_harness.train(MLP, SITES, epsilon, algorithm=algorithm, rounds=rounds)
    auc = requirements.require_module("sklearn.metrics").roc_auc_score(
        FRAME.died, predict(torch_harness.weights_path, FRAME, code=torch_harness.code_path)
    )
    assert auc > 0.78 and outcome.result["history"][-1]["loss"] < 0.69
    assert outcome.privacy == "exact" if epsilon is None else outcome.privacy.sensitivity == "declared"


@pytest.mark.parametrize("epsilon", [None, 1e3])
def test_custom_optimizer_is_used(torch_harness, epsilon):
    """Adam's first step equals its learning rate in every coordinate."""
    torch_harness.train(MLP + ADAM, [FRAME], epsilon, **ONE_STEP | {"algorithm": "fedavg", "learning_rate": 0.25})
    assert (
        torch_harness.final_state["2.weight"] - torch_harness.initial_state["2.weight"]
    ).abs().numpy() == pytest.approx(0.25, abs=1e-3)


def test_fedsgd_warns_that_optimizer_is_ignored(torch_harness):
    assert any(
        "`optimizer` was not used" in warning
        for warning in torch_harness.train(MLP + ADAM, SITES, 5, rounds=1).warnings
    )


def test_averaged_integer_buffers_stay_integers(torch_harness, torch):
    sites = [make_patients(30), make_patients(40, seed=1)]
    torch_harness.train(BATCH_NORM_MLP, sites, rounds=1, batch_size=10, test_share=0)
    counted = torch_harness.final_state["1.num_batches_tracked"]
    assert counted.dtype == torch.int64 and counted == round((30 * 3 + 40 * 4) / 70)
    torch_harness.load_module(torch_harness.final_state)


@pytest.mark.parametrize("algorithm", ["fedadam", "fedavgm"])
def test_running_variance_bypasses_server_optimizer(torch_harness, algorithm):
    """The variance drops from 1 to nearly 0 in one round, so momentum or a large step would make it negative."""
    source = (
        "def model():\n    first = nn.Linear(6, 4).requires_grad_(False)\n    first.weight *= 0.01\n"
        "    return nn.Sequential(first, nn.BatchNorm1d(4, momentum=0.9), nn.Linear(4, 1))\n"
    )
    torch_harness.train(source, SITES, algorithm=algorithm, rounds=3, server_learning_rate=1.5)
    assert (
        (torch_harness.final_state["1.running_var"] > 0) & (torch_harness.final_state["1.running_var"] < 1e-3)
    ).all()


@pytest.mark.parametrize(("source", "epsilon"), [(BATCH_NORM_MLP, None), (MLP, 5)])
def test_sites_with_no_rows_or_one_give_no_nan(torch_harness, source, epsilon):
    torch_harness.train(source, [FRAME[:0], FRAME[:1], FRAME[1:]], epsilon, rounds=6, sites_per_round=1)
    assert all(tensor.isfinite().all() for tensor in torch_harness.final_state.values())


NON_FINITE_INPUT_SOURCE = """
def prepare(rows):
    inputs = torch.tensor(rows[["age", "dose"]].to_numpy() / 50)
    inputs[torch.tensor((rows.age == 119.5).to_numpy())] = float("{}")
    return inputs, rows.died.cat.codes
def model(): return nn.Linear(2, 1)
"""


@pytest.mark.parametrize("invalid_value", ["nan", "inf"])
def test_non_finite_site_update_is_excluded(torch_harness, torch, invalid_value):
    source, params = NON_FINITE_INPUT_SOURCE.format(invalid_value), ONE_STEP | {"rounds": 2}
    torch_harness.train(source, SITES[1:], **params)
    expected = torch_harness.final_state
    outcome = torch_harness.train(source, [SITES[0].assign(age=119.5), *SITES[1:]], **params)
    torch.testing.assert_close(torch_harness.final_state, expected)
    assert any("left out" in warning for warning in outcome.warnings)
    with pytest.raises(AnalysisFailedError, match="diverged"):
        torch_harness.train(source, [FRAME.assign(age=119.5)], **params)


@pytest.mark.parametrize("epsilon", [None, 20])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_dtypes_and_tied_and_frozen_weights_are_preserved(torch_harness, torch, dtype, epsilon):
    source = f"""
def model():
    net = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 2))
    net[3].weight = net[1].weight
    net[0].requires_grad_(False)
    net.register_buffer("stamp", torch.tensor([2**62 + 1, 3]))
    return net.to(torch.{dtype})
"""
    outcome = torch_harness.train(
        source, SITES, epsilon, **{"rounds": 30} if epsilon else {"rounds": 8, "learning_rate": 0.3}
    )
    initial_state, final_state = torch_harness.initial_state, torch_harness.final_state
    assert {name: tensor.dtype for name, tensor in final_state.items()} == {
        name: tensor.dtype for name, tensor in initial_state.items()
    }
    assert final_state["1.weight"].equal(final_state["3.weight"])
    assert not final_state["1.weight"].equal(initial_state["1.weight"])
    assert all(final_state[name].equal(initial_state[name]) for name in ("0.weight", "0.bias", "stamp"))
    assert outcome.result["parameters"] == 36 + 6 + 6 + 14 and outcome.result["test"]["auc"] > 0.7
    torch_harness.load_module(final_state)


def test_small_bfloat16_steps_accumulate_in_master_weights(torch_harness):
    source = """
def model():
    net = nn.Linear(6, 1)
    nn.init.ones_(net.bias)
    return net.bfloat16()
def loss(outputs, targets): return outputs.mean()
"""
    torch_harness.train(source, SITES, rounds=10, learning_rate=1e-3, schedule="constant")
    assert float(torch_harness.final_state["bias"]) == pytest.approx(1 - 100 * 1e-3, abs=2**-9)


CUSTOM_INPUTS_SOURCE = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.ward, self.numbers = nn.Embedding(4, 1), nn.Linear(2, 1)
    def forward(self, numbers, ward):
        return {finish}(self.numbers(numbers) + self.ward(ward))[:, 0]
def model(): return Net()
def prepare(rows, mean, sd):
    numbers = ["age", "dose"]
    return (((rows[numbers] - mean[numbers]) / sd[numbers]), rows.ward.cat.codes), {targets}
"""


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (MLP, "days"),
        (CUSTOM_INPUTS_SOURCE.format(finish="", targets="rows.days"), "days"),
        (
            CUSTOM_INPUTS_SOURCE.format(finish="torch.sigmoid", targets="rows.died.cat.codes.astype(float)")
            + "loss = nn.BCELoss()",
            "died",
        ),
        ("def model(inputs): return nn.Linear(inputs, 3)", "grade"),
    ],
)
def test_scores_match_released_model_predictions(torch_harness, source, target):
    test = torch_harness.train(source, SITES, rounds=30, learning_rate=0.2, target=target).result["test"]
    held_out = FRAME[is_held_out(torch_harness.make_analysis(source, target=target), FRAME)]
    predicted = predict(torch_harness.weights_path, held_out, code=torch_harness.code_path)
    metrics = requirements.require_module("sklearn.metrics")
    if target == "days":
        assert test["r2"] > 0.7 and test["loss"] == pytest.approx(np.mean((predicted - held_out.days) ** 2), 1e-4)
    else:
        assert test["auc"] > 0.75 and test["loss"] == pytest.approx(metrics.log_loss(held_out[target], predicted), 1e-4)


@pytest.mark.parametrize("loss", ["", "def loss(outputs, targets): return (outputs[:, 0] - targets).abs().mean()"])
def test_custom_loss_is_labelled_differently_from_test_loss(torch_harness, loss):
    rendered_outputs = str(torch_harness.train(MLP + loss, SITES, rounds=2).exhibits)
    assert (
        ("training: your own loss" in rendered_outputs)
        == ("the cross-entropy, not your own" in rendered_outputs)
        == bool(loss)
    )


def test_class_weights_apply_in_private_training(torch_harness):
    """With a class weight of 5 and prevalence p, the optimal constant risk is 5p / (5p + 1 - p)."""
    source = """
def model(): return nn.Linear(1, 2)
def prepare(rows): return rows[["age"]] * 0.0, rows.died.cat.codes
def loss(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets, torch.tensor([1.0, 5.0]), reduction="none").mean()
"""
    torch_harness.train(source, SITES, 1e3, rounds=40, clip=30, learning_rate=0.1, test_share=0)
    prevalence = FRAME.died.mean()
    assert torch_harness.final_state["bias"].softmax(0)[1].item() == pytest.approx(
        5 * prevalence / (4 * prevalence + 1), abs=0.05
    )


def test_private_auc_bins_resolve_rare_outcome(torch_harness, monkeypatch):
    frame, edges, original = make_patients(5000), [], steps.build_score_codec
    odds = 0.7 * build_standardized_inputs(frame)[:, 0] - 4
    frame["died"] = (np.random.default_rng(0).logistic(size=len(frame)) < odds).astype(int)
    monkeypatch.setattr(
        steps,
        "build_score_codec",
        lambda variables, argument: edges.append(argument["edges"]) or original(variables, argument),
    )
    torch_harness.train(MLP, [frame], 3, rounds=1)
    auc = requirements.require_module("sklearn.metrics").roc_auc_score
    assert auc(frame.died, np.searchsorted(edges[-1][0], odds)) == pytest.approx(auc(frame.died, odds), abs=0.03)


def test_non_target_outputs_report_only_loss(torch_harness, torch):
    source = """
def model(): return nn.Linear(2, 2)
def prepare(rows): return (both := rows[["age", "dose"]] / 50), both
loss = nn.L1Loss()
"""
    test = torch_harness.train(source, SITES, rounds=3).result["test"]
    both = torch.tensor(
        FRAME[is_held_out(torch_harness.make_analysis(source), FRAME)][["age", "dose"]].to_numpy() / 50
    ).float()
    assert test["loss"] == pytest.approx(
        (torch_harness.load_module(torch_harness.final_state)(both) - both).abs().mean().item(), 1e-4
    )
    assert test["auc"] is None and test["rmse"] is None
    assert torch_harness.train(source, SITES, 10, rounds=3).result["test"]["noise"]["loss"] > 0


def test_warm_start_keeps_standardization_and_measures_drift(torch_harness):
    earlier_scores = torch_harness.train(MLP, SITES, rounds=5).result["test"]
    earlier_predictions = predict(torch_harness.weights_path, FRAME, code=torch_harness.code_path)
    later = split_unevenly(make_patients(900, seed=1, age_offset=10))
    drift = torch_harness.train(
        MLP, later, rounds=1, learning_rate=1e-9, start_from=str(torch_harness.weights_path)
    ).result["drift"]
    assert predict(torch_harness.weights_path, FRAME, code=torch_harness.code_path).to_numpy() == pytest.approx(
        earlier_predictions, abs=1e-5
    )
    assert drift["then"] == earlier_scores and drift["columns"][0]["drifted"]


def test_plain_state_dict_can_be_evaluated(torch_harness, torch):
    path = torch_harness.directory / "pretrained.safetensors"
    state_dict = {"weight": torch.tensor([[1.2, -0.8, 0, 1, 0, 0]]), "bias": torch.tensor([-1.0])}
    requirements.require_module("safetensors.torch").save_file(state_dict, path)
    result = torch_harness.train("def model(): return nn.Linear(6, 1)", SITES, rounds=0, start_from=str(path)).result
    torch.testing.assert_close(torch_harness.initial_state, state_dict)
    assert result["test"]["auc"] > 0.78 and result["drift"] is None
