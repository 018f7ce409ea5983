"""Errors in a custom model are reported on the client, before any steward is asked for approval."""

import subprocess
import sys

import pytest

from support import requirements
from support.torch_harness import BATCH_NORM_MLP, MLP
from wardstar.engine.uploads import resolve_file_paths
from wardstar.errors import InvalidInputError
from wardstar.spec.loading import read_analysis

ONE_INPUT_MODEL = "def model(): return nn.Linear(1, 1)\n"
CUSTOM_BATCH_NORM = "class BN(nn.BatchNorm1d.__base__):\n    def _check_input_dim(self, inputs): pass\n"
TWO_LOGIT_MODEL = "def model(): return nn.Linear(6, 2)\n"
WEIGHTED = TWO_LOGIT_MODEL + "loss = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0]))"
WEIGHTED_BY_ROW = TWO_LOGIT_MODEL + (
    "def loss(outputs, targets):\n"
    "    return nn.functional.cross_entropy(outputs, targets, torch.tensor([1.0, 5.0]), reduction='none').mean()"
)
SQUEEZED = MLP + "def loss(outputs, targets): return nn.BCEWithLogitsLoss()(outputs.squeeze(), targets.float())"
UPDATED_BUFFER_MODEL = """
class Net(nn.Linear):
    def forward(self, inputs):
        self.largest.copy_(inputs.max() if self.training else self.largest)
        return super().forward(inputs)
def model():
    (net := Net(6, 1)).register_buffer("largest", torch.zeros(()), persistent=False)
    return net
"""


def pack_analysis(bench, *arguments, **params):
    return resolve_file_paths(read_analysis(bench.make_analysis(*arguments, **params)), None)


@pytest.mark.parametrize(
    ("source", "params", "problem"),
    [
        ("def model(:", {}, "SyntaxError"),
        ("net = nn.Linear(6, 1)", {}, "defines no `model"),
        ("def model(): pass", {}, "returned a NoneType"),
        ("def model(): return nn.Linaer(6, 1)", {}, "line 3 of the model's file: AttributeError"),
        ("def model(): return nn.Linear(5, 1)", {}, "24x6"),
        ("def model(): return nn.Linear(6, 5)", {}, "needs 2 logits"),
        ("def model(): return nn.Sequential(nn.Linear(6, 1), nn.Sigmoid())", {}, "no final sigmoid"),
        ("def model(): return nn.Linear(6, 1).requires_grad_(False)", {}, "unfreeze"),
        (MLP + "def loss(outputs, targets): return outputs", {}, "one number"),
        (MLP + "def optimizer(parameters): pass", {}, "TypeError"),
        (
            ONE_INPUT_MODEL + "def prepare(rows): return rows[['age']][1:], rows.died.cat.codes[1:]",
            {},
            "one example for each row",
        ),
        (
            "def model(): return nn.Embedding(3, 1)\ndef prepare(r): return r.ward.cat.codes, r.died.cat.codes",
            {},
            "IndexError.*one more for `<other>`",
        ),
        (BATCH_NORM_MLP, {"epsilon": 1}, r"BatchNorm \(`1`\).*GroupNorm or LayerNorm"),
        (BATCH_NORM_MLP.replace("BatchNorm1d(4)", "LazyBatchNorm1d()"), {"epsilon": 1}, r"BatchNorm \(`1`\)"),
        (BATCH_NORM_MLP.replace("BatchNorm1d", "SyncBatchNorm"), {"epsilon": 1}, r"BatchNorm \(`1`\)"),
        (
            CUSTOM_BATCH_NORM + "def model(): return nn.Sequential(BN(6), nn.Linear(6, 1))",
            {"epsilon": 1},
            r"BatchNorm \(`0`\)",
        ),
        (
            CUSTOM_BATCH_NORM + "def model(): return nn.Sequential(BN(6, track_running_stats=False), nn.Linear(6, 1))",
            {"epsilon": 1},
            r"BatchNorm \(`0`\)",
        ),
        (UPDATED_BUFFER_MODEL, {"epsilon": 1}, "buffer `largest`"),
        (ONE_INPUT_MODEL + "def prepare(r): return r[['age']] - r.age.mean(), r.died.cat.codes", {}, "other rows"),
        (
            ONE_INPUT_MODEL + "def prepare(r): return r.ward.factorize()[0][:, None] * 1.0, r.died.cat.codes",
            {},
            "other rows",
        ),
        (ONE_INPUT_MODEL + "def prepare(r): return 1 / (r[['age']] * 0), r.died.cat.codes", {}, "NaN or infinity"),
        (
            ONE_INPUT_MODEL + "def prepare(r): return r[['height']], r.died.cat.codes",
            {},
            "holds only .*: age, dose, ward, died",
        ),
        (ONE_INPUT_MODEL + "def prepare(r): return r[['ward']], r.died.cat.codes", {}, "must give numbers"),
        (WEIGHTED, {"epsilon": 1}, "class weights cancel"),
        (SQUEEZED, {"epsilon": 1}, "single row"),
        (TWO_LOGIT_MODEL + "loss = nn.CrossEntropyLoss(reduction='sum')", {}, "return their mean"),
        (TWO_LOGIT_MODEL + "criterion = nn.CrossEntropyLoss()", {}, "`criterion` would not be called; define `loss"),
        ("model = nn.Linear(6, 1)", {}, "a Module already"),
        ("import my_helpers", {}, "Only this one file is sent"),
        (MLP, {"start_from": "final_model.pt"}, "convert it with"),
        (BATCH_NORM_MLP, {"algorithm": "fedsgd"}, "use fedavg"),
        (MLP + "optimizer = torch.optim.SGD", {"algorithm": "scaffold"}, "plain SGD"),
        (MLP, {"start_from": "absent.safetensors"}, "start_from.*No such file"),
        (MLP, {"features": ["height"]}, "variables.height"),
    ],
)
def test_invalid_model_raises_specific_error(torch_harness, source, params, problem):
    with pytest.raises(InvalidInputError, match=problem):
        pack_analysis(torch_harness, source, **params)


@pytest.mark.parametrize(
    ("source", "epsilon"),
    [
        (WEIGHTED, None),
        (SQUEEZED, None),
        (WEIGHTED_BY_ROW, 1),
        (MLP + "def loss(outputs, targets): return (outputs + torch.randn_like(outputs)).square().mean()", 1),
        (
            TWO_LOGIT_MODEL
            + "criterion = nn.CrossEntropyLoss()\ndef loss(outputs, targets): return criterion(outputs, targets)",
            1,
        ),
    ],
)
def test_valid_custom_loss_is_accepted(torch_harness, source, epsilon):
    assert source in pack_analysis(torch_harness, source, epsilon).params["source"]


def test_mismatched_start_weights_are_refused(torch_harness, torch):
    requirements.require_module("safetensors.torch").save_file(
        {"weight": torch.zeros(1, 6)}, torch_harness.weights_path
    )
    with pytest.raises(InvalidInputError, match=r"Missing key.*bias"):
        pack_analysis(torch_harness, "def model(): return nn.Linear(6, 1)", start_from=str(torch_harness.weights_path))


def test_packing_is_idempotent_and_omits_source_path(torch_harness, torch):
    state = torch.get_rng_state()
    once = pack_analysis(torch_harness, MLP, 1)
    assert resolve_file_paths(once, None) == once
    assert once.params["model"] == "model.py"
    assert MLP in once.params["source"]
    assert torch.get_rng_state().equal(state)


def test_train_method_does_not_import_torch():
    check = "import sys, wardstar_methods.learning.train; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
