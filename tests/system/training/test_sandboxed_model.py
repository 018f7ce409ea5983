"""A custom model in real sandboxes: at real nodes, and in `wardstar simulate`."""

import hashlib
from pathlib import Path

from support import requirements
from support.federation import APPROVE_ALL, ProcessFederation
from support.learning_factories import make_patients
from support.torch_harness import BATCH_NORM_MLP, SOURCE_HEADER, load_state_dict
from wardstar import simulate

SITES = [make_patients(400).round(3), make_patients(250, seed=1).round(3)]
SOURCE = BATCH_NORM_MLP.replace("nn.Tanh()", "nn.Tanh(), nn.Dropout(0.1)") + "print('a word from the model')\n"


def test_code_needs_approval_and_training_survives_restarts(torch_harness, torch, tmp_path):
    params = {"algorithm": "fedavgm", "rounds": 60, "evaluate_every": 20}
    expected = torch_harness.train(SOURCE, SITES, **params).result
    (directory := tmp_path / "federation").mkdir()
    with ProcessFederation(directory) as federation:
        for site, table in zip(("berlin", "lyon"), SITES, strict=True):
            rows, rule = table.itertuples(index=False), APPROVE_ALL | {"methods": ["train"]}
            federation.add_site(site, rows, ",".join(table), allow_exact=True, rules=[rule])
        federation.wait_until_online()
        client = federation.client
        private_id = client.submit(
            torch_harness.make_analysis(SOURCE.replace("BatchNorm1d", "LayerNorm"), 1, rounds=5) | {"patient": None}
        ).id
        assert federation.wait_for_state("berlin", private_id, "pending", "approved", "ready").state == "pending"
        client.cancel(private_id)

        id = client.submit(torch_harness.make_analysis(SOURCE, **params) | {"patient": None}).id
        federation.wait_for_state("berlin", id, "pending")
        review_output = federation.run_node_command("berlin", "show", id).stdout
        assert "nn.BatchNorm1d" in review_output
        assert hashlib.sha256((SOURCE_HEADER + SOURCE).encode()).hexdigest()[:16] in review_output
        federation.approve_request(id)
        federation.wait_until(lambda: client.status(id).rounds >= 15, "round 15")
        assert client.status(id).is_open
        federation.restart("hub")
        federation.restart("lyon")
        outcome = client.wait(id)
        assert outcome.status == "completed", outcome.error
        client.save(outcome, tmp_path / "out")
        assert (
            "a word from the model"
            in federation.open_node("berlin")
            .get_script_log_path(federation.open_node("berlin").request_repository.get(id))
            .read_text()
        )
        for party in ("hub", "berlin"):
            assert "libtorch" not in Path(f"/proc/{federation.processes[party].pid}/maps").read_text()
    torch.testing.assert_close(load_state_dict(tmp_path / "out/model.safetensors"), torch_harness.final_state)
    assert len(outcome.result["history"]) == 3 and outcome.result["test"]["rows"] == expected["test"]["rows"]


def test_the_example_trains_privately_in_simulate(torch, tmp_path):
    examples = requirements.REPOSITORY_ROOT / "examples"
    sites = [examples / "sites/berlin.csv", examples / "sites/lyon.csv"]
    outcome = simulate(examples / "own_model/train.yaml", sites, out=tmp_path, seed=0)
    assert outcome.privacy.sensitivity == "declared" and outcome.result["test"]["rmse"] < 25
    assert load_state_dict(tmp_path / "model.safetensors")["0.weight"].shape == (8, 4)
