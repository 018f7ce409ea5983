"""Training on CUDA, compared with the same training on the CPU. Without a GPU most of these tests skip, even in CI."""

import numpy as np
import pytest
import yaml

from support import requirements
from support.federation import ProcessFederation
from support.learning_factories import make_patients
from support.torch_harness import MLP, load_state_dict
from wardstar import simulate
from wardstar.sandbox.settings import SandboxSettings

EXAMPLE = requirements.REPOSITORY_ROOT / "examples/own_model"
EXAMPLE_SITES = {site: requirements.REPOSITORY_ROOT / f"examples/sites/{site}.csv" for site in ("berlin", "lyon")}
PRIVATE = {"epsilon": 3.0, "delta": 1e-6}
CPU_FALLBACK_MESSAGE = "falling back to the CPU"
DEVICE_LOGGING_SOURCE = """
import functools
log_device, base_model = functools.cache(lambda device: print("computes on", device)), model
@functools.wraps(base_model)
def model(**kwargs):
    (net := base_model(**kwargs)).register_forward_hook(lambda module, inputs, outputs: log_device(outputs.device.type))
    return net
"""
ADAM = "def optimizer(parameters, lr): return torch.optim.Adam(parameters, lr)\n"
# Only one patient's index is out of range. On CUDA that is a device-side assertion, which breaks all later calls.
BAD_INDEX = """
def model(): return nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 1))
def prepare(rows): return rows.ward.cat.codes + 9 * (rows.age == 77.125), rows.died.cat.codes
"""
LAYERS = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.wave, self.norm = nn.Conv1d(1, 2, 3), nn.BatchNorm1d(2)
        self.cell, self.head = nn.LSTM(4, 3, batch_first=True), nn.Linear(3, 1)
    def forward(self, inputs):
        return self.head(self.cell(self.norm(self.wave(inputs[:, None])))[0][:, -1])
def model(): return Net()
"""
CASES = {
    "layers": (LAYERS, None, {}, False),
    "private layers": (LAYERS.replace("BatchNorm1d(2)", "GroupNorm(1, 2)"), 3, {}, False),
    "optimizer": (MLP + ADAM, None, {"algorithm": "fedprox"}, False),
    "private optimizer": (MLP + ADAM, 3, {"algorithm": "fedavg"}, False),
    "bad index": (BAD_INDEX + ADAM, 3, {"algorithm": "fedavg", "test_share": 0}, True),
    "tensor on the CPU": (
        MLP + "def loss(o, t): return ((o - t[:, None]) @ torch.ones(1)).square().mean()",
        3,
        {},
        True,
    ),
}


@pytest.fixture
def gpu(torch):
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")


def make_example_analysis(directory, privacy):
    (code := directory / "model.py").write_text((EXAMPLE / "model.py").read_text() + DEVICE_LOGGING_SOURCE)
    analysis = yaml.safe_load((EXAMPLE / "train.yaml").read_text())
    return analysis | {"privacy": privacy, "params": analysis["params"] | {"model": str(code)}}


@pytest.fixture
def simulate_on_device(tmp_path, monkeypatch, capfd):
    """A function that simulates an analysis on a device, and returns the weights and the sandboxes' output."""

    def run_simulation(analysis, sites, device):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0" if device == "cuda" else "")
        simulate(analysis, sites, out=tmp_path / device, seed=0)
        printed = capfd.readouterr().err
        assert ("computes on cuda" in printed) == (device == "cuda"), printed
        return load_state_dict(tmp_path / device / "model.safetensors"), printed

    return run_simulation


@pytest.mark.parametrize("privacy", ["exact", PRIVATE], ids=["exact", "private"])
def test_example_on_gpu_matches_cpu(gpu, torch, tmp_path, simulate_on_device, privacy):
    actual, printed = simulate_on_device(analysis := make_example_analysis(tmp_path, privacy), EXAMPLE_SITES, "cuda")
    assert CPU_FALLBACK_MESSAGE not in printed
    torch.testing.assert_close(actual, simulate_on_device(analysis, EXAMPLE_SITES, "cpu")[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_other_models_on_gpu_match_cpu(gpu, torch, torch_harness, simulate_on_device, case):
    source, epsilon, params, expects_fallback = CASES[case]
    sites = [make_patients(400), make_patients(250, seed=1)]
    sites[0].loc[7, "age"] = 77.125
    analysis = torch_harness.make_analysis(source + DEVICE_LOGGING_SOURCE, epsilon, rounds=5, **params)
    actual, printed = simulate_on_device(analysis, sites, "cuda")
    assert (CPU_FALLBACK_MESSAGE in printed) == expects_fallback, printed
    torch.testing.assert_close(actual, simulate_on_device(analysis, sites, "cpu")[0], atol=1e-3, rtol=0)


def test_real_nodes_train_on_the_gpu_inside_the_process_sandbox(gpu, torch, tmp_path, simulate_on_device):
    SandboxSettings().build_runner(for_training=True).check_available()
    with ProcessFederation(tmp_path) as federation:
        for site, path in EXAMPLE_SITES.items():
            datasets = {"patients": {"files": str(path), "patient": "id"}}
            federation.add_node(site, {"noise_by": "hub", "allow_exact": True, "datasets": datasets})
        federation.wait_until_online()
        for privacy in (PRIVATE, "exact"):
            analysis = make_example_analysis(tmp_path, privacy) | {"sites": list(EXAMPLE_SITES)}
            outcome = federation.run(analysis)
            assert outcome.status == "completed", outcome.error
            node = federation.open_node("berlin")
            log = node.get_script_log_path(node.request_repository.get(outcome.id)).read_text()
            assert "computes on cuda" in log and CPU_FALLBACK_MESSAGE not in log, log
        federation.client.save(outcome, tmp_path / "real")
    expected, _ = simulate_on_device(analysis | {"patient": "id"}, EXAMPLE_SITES, "cpu")
    torch.testing.assert_close(load_state_dict(tmp_path / "real/model.safetensors"), expected, atol=1e-4, rtol=0)


def test_worker_falls_back_to_cpu_after_device_failure(torch_harness, torch, capfd):
    """The meta device always fails, because its tensors cannot be copied to the CPU."""
    sites, params = [make_patients(200), make_patients(150, seed=1)], {"algorithm": "fedavg", "rounds": 2}
    torch_harness.train(MLP + ADAM, sites, 3, **params)
    expected = torch_harness.final_state["0.weight"].numpy().copy()
    torch_harness.train(MLP + ADAM, sites, 3, device="meta", **params)
    assert capfd.readouterr().err.count(CPU_FALLBACK_MESSAGE) == len(sites)
    assert np.array_equal(torch_harness.final_state["0.weight"], expected)
    assert not np.array_equal(torch_harness.initial_state["0.weight"], expected)
