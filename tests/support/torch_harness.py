"""Train a custom model through the whole engine, with its workers in this process because torch is slow to import."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from support import requirements
from support.learning_factories import make_training_analysis
from wardstar.engine.in_memory import build_simulated_federation
from wardstar.engine.uploads import replace_files_with_digests
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.simulation.local_sites import LocalSites
from wardstar.spec.loading import read_analysis

SOURCE_HEADER = "import torch\nfrom torch import nn\n"
MLP = "def model(inputs): return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, 1))\n"
BATCH_NORM_MLP = "def model(): return nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))\n"


def load_state_dict(path):
    return requirements.require_module("safetensors.torch").load_file(path)


@dataclass
class TorchHarness:
    directory: Path

    @property
    def weights_path(self):
        return self.directory / "model.safetensors"

    @property
    def code_path(self):
        return self.directory / "model.py"

    def make_analysis(self, source, epsilon=None, **params):
        self.code_path.write_text(SOURCE_HEADER + source)
        analysis = make_training_analysis(epsilon=epsilon)
        analysis["params"] |= {"model": str(self.code_path)} | params
        return analysis

    def train(self, source, sites, epsilon=None, device="cpu", **params):
        """Train the model, and return the outcome.

        Set `initial_state` and `final_state` to its state before and after.
        """
        from wardstar_methods.learning.models.pytorch.sandbox_worker import WorkerServer

        named_sites = {f"site-{index}": site for index, site in enumerate(sites)}
        spec, uploads = replace_files_with_digests(
            read_analysis(self.make_analysis(source, epsilon, **params), sites=list(named_sites)), None
        )
        validated = ValidatedAnalysis.validate_analysis(spec)
        torch_device = requirements.require_module("torch").device(device)
        loaded, _ = LocalSites(named_sites).load_cohorts(validated)
        cohorts = {
            name: validated.attach_sandbox_worker(cohort, lambda _: WorkerServer(torch_device))
            for name, cohort in loaded.items()
        }
        federation = build_simulated_federation(validated, cohorts, seed=0)
        federation.uploads = uploads
        outcome, files = federation.run()
        self.initial_state = load_state_dict(*uploads.values())
        if files:
            self.weights_path.unlink(missing_ok=True)  # Tensors loaded earlier are memory maps of this file.
            self.weights_path.write_bytes(files["model.safetensors"])
            self.final_state = load_state_dict(self.weights_path)
        return outcome

    def load_module(self, state):
        """Build the model and load `state` strictly, as a user would."""
        exec(self.code_path.read_text(), hooks := {})
        model = hooks["model"](*[6] * hooks["model"].__code__.co_argcount)
        model.load_state_dict(state)
        return model


def build_standardized_inputs(frame):
    numbers = frame[["age", "dose"]]
    indicators = np.equal.outer(frame.ward.to_numpy(), ["heart", "lung", "bone", "other"])
    return np.hstack([(numbers - numbers.mean()) / numbers.std(ddof=0), indicators]).astype(np.float32)
