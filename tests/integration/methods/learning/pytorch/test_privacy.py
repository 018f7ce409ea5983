"""Per-patient gradient clipping, and the fixed-point encoding of the clipped sum."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import requirements
from support.learning_factories import FEATURES, VARIABLES, make_patients, split_unevenly
from support.torch_harness import MLP, SOURCE_HEADER
from wardstar.errors import ScriptError
from wardstar.privacy.declared import Declared
from wardstar.privacy.fixed_point import FixedPointEncoding
from wardstar.spec.analysis import Variable
from wardstar_methods.learning.params import TrainParams

CLIP = 0.8
RECURRENT = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(1, 3, batch_first=True), nn.Linear(3, 1)
    def forward(self, inputs):
        return self.head(self.cell(inputs[..., None])[0][:, -1]) * (1 if inputs.sum() < 1e9 else 0)
def model(): return Net()
"""


class ClippingCase:
    """Random rows for the given patients, and a worker that computes the clipped gradient sum over a subset of them."""

    def __init__(self, source, patient):
        from wardstar_methods.learning.models.pytorch.sandbox_worker import TorchWorker

        torch, rng, row_count = requirements.require_module("torch"), np.random.default_rng(0), len(patient)
        params = TrainParams(model="model.py", source=SOURCE_HEADER + source, target="died", features=FEATURES)
        self.worker = TorchWorker(params, {name: Variable(**declaration) for name, declaration in VARIABLES.items()})
        exec(SOURCE_HEADER + source, hooks := {})
        self.model = hooks["model"](*[6] * hooks["model"].__code__.co_argcount)
        self.numeric_values = rng.normal(size=(row_count, 2))
        wards = rng.integers(4, size=row_count)
        died = rng.integers(2, size=row_count)
        self.rows = [np.array(patient), self.numeric_values, wards[:, None] + 2, died, np.zeros(row_count, np.int8)]
        self.inputs = torch.tensor(np.hstack([self.numeric_values, np.eye(4)[wards]])).float()
        self.targets = torch.tensor(died).float()[:, None]
        self.weights = torch.nn.utils.parameters_to_vector(self.model.parameters()).detach().numpy()

    def sum_clipped(self, selection=slice(None), is_private=True):
        scaling = {
            "centre": np.zeros(6),
            "scale": np.ones(6),
            "alias": np.arange(6),
            "target_centre": 0,
            "target_sd": 1,
        }
        rows = [part[selection] for part in self.rows]
        context = {"weights": self.weights, "fixed": {}, "scaling": scaling, "rows": rows, "is_private": is_private}
        return self.worker.sum_clipped_gradients(context, CLIP)


def test_clipping_matches_opacus_with_one_row_per_patient(torch):
    opacus, sample = requirements.require_module("opacus"), ClippingCase(MLP, range(200))
    model = opacus.GradSampleModule(sample.model, loss_reduction="sum")
    sgd = torch.optim.SGD(model.parameters(), 1)
    optimizer = opacus.optimizers.DPOptimizer(sgd, noise_multiplier=0, max_grad_norm=CLIP, expected_batch_size=200)
    torch.nn.BCEWithLogitsLoss(reduction="sum")(model(sample.inputs.requires_grad_()), sample.targets).backward()
    norms = torch.cat([parameter.grad_sample.flatten(1) for parameter in model.parameters()], dim=1).norm(dim=1)
    assert norms.min() < CLIP < norms.max()
    optimizer.clip_and_accumulate()
    expected = torch.cat([parameter.summed_grad.flatten() for parameter in model.parameters()]).detach().numpy()
    assert sample.sum_clipped() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("source", [MLP, RECURRENT], ids=["vmap", "one by one"])
def test_patient_rows_are_clipped_together(torch, source):
    patient = np.repeat(np.arange(9), [1, 5, 2, 2, 1, 30, 5, 2, 1])
    sample, expected = ClippingCase(source, patient), 0
    for patient_id in range(9):
        loss = torch.nn.BCEWithLogitsLoss(reduction="sum")(
            sample.model(sample.inputs[patient == patient_id]), sample.targets[patient == patient_id]
        )
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(sample.model.parameters()))])
        expected += gradient * min(1, CLIP / gradient.norm())
    assert sample.sum_clipped() == pytest.approx(expected.numpy(), abs=1e-5)
    assert np.linalg.norm(sample.sum_clipped() - sample.sum_clipped(patient != 5)) <= CLIP * 1.0001


def test_patient_causing_nan_or_error_is_excluded(torch):
    source = """
def model(): return nn.Linear(2, 1)
def prepare(rows):
    assert not (rows.age == 1234).any()
    return rows[["age", "dose"]], rows.died.cat.codes
"""
    sample = ClippingCase(source, patient := np.arange(40) // 2)
    expected = sample.sum_clipped(~np.isin(patient, [3, 11]))
    sample.numeric_values[6, 0], sample.numeric_values[23, 0] = 1234, np.nan
    assert sample.sum_clipped() == pytest.approx(expected, abs=1e-5)
    with pytest.raises(AssertionError):
        sample.sum_clipped(is_private=False)


def test_site_validates_model_independently(torch_harness, monkeypatch):
    for module in ("models.pytorch.packing", "pytorch_adapter"):
        monkeypatch.setattr(f"wardstar_methods.learning.{module}.validate_compatibility", lambda *_, **__: None)
    source = "def model(): return nn.Sequential(nn.BatchNorm1d(6, track_running_stats=False), nn.Linear(6, 1))"
    with pytest.raises(ScriptError, match="GroupNorm"):
        torch_harness.train(source, split_unevenly(make_patients(300)), 1, rounds=1)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(1, 300), st.floats(1e-3, 1e3), st.sampled_from([0, 1, 1e4, 1e12]), st.integers(0, 99))
def test_fixed_point_encoding_preserves_declared_sensitivity(width, clip, magnitude, seed):
    rng, layout = np.random.default_rng(seed), Declared(width, clip)
    encoding = FixedPointEncoding.from_layout(layout, 3, 0.1)
    total = rng.normal(0, magnitude * clip, width)
    patient = rng.normal(size=width)
    total[rng.integers(width)] = rng.choice([0, np.nan, np.inf])
    encoded_sums = np.zeros((2, width), encoding.dtype)
    for destination, output in zip(
        encoded_sums, (total, total + patient * clip / np.linalg.norm(patient)), strict=True
    ):
        layout.accumulate(output, 0, encoding.scale, destination, exact=False)
    assert np.linalg.norm(encoded_sums[1] - encoded_sums[0]) <= layout.get_sensitivity(encoding.scale)
    assert np.abs(encoded_sums).max() <= layout.get_max_magnitude(encoding.scale)


def test_dropout_masks_are_unpredictable(torch):
    """Masks are drawn in row order, so if they were known, removing one patient would change all later gradients."""
    sample = ClippingCase(MLP.replace("nn.Tanh()", "nn.Dropout()"), range(200))
    sample.sum_clipped()
    assert np.linalg.norm(sample.sum_clipped() - sample.sum_clipped()) > CLIP
    after = torch.get_rng_state()
    torch.manual_seed(torch.initial_seed())
    sample.worker._clipper.sum_clipped_gradients(*sample.worker._batch_cache.values(), np.arange(200), CLIP)
    assert not torch.equal(after, torch.get_rng_state()), "torch reads only 32 bits of a seed, which can be guessed"


def test_exact_fedsgd_excludes_site_with_infinite_gradient(torch_harness):
    source = """
def model(): return nn.Linear(1, 1)
def prepare(rows): return rows[["dose"]] / 40, rows.died.cat.codes + 1e30 * (rows.age == 77.125)
def loss(outputs, targets): return (outputs[:, 0] - targets).square().mean()
"""
    valid_site, invalid_site = make_patients(300), make_patients(50, seed=1).assign(age=77.125)
    options = {"algorithm": "fedsgd", "rounds": 5, "test_share": 0}
    torch_harness.train(source, [valid_site], **options)
    expected = torch_harness.final_state["weight"].item()
    outcome = torch_harness.train(source, [valid_site, invalid_site], **options)
    assert torch_harness.final_state["weight"].item() == pytest.approx(expected, abs=1e-4)
    assert sum("was left out" in warning for warning in outcome.warnings) == 1
