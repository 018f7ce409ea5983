"""Training on a real hub and real nodes, some of which are killed."""

import numpy as np
import pytest
import yaml

from support import requirements
from support.federation import ProcessFederation, run_cli
from support.learning_factories import make_patients, make_training_analysis, run_training, split_unevenly
from wardstar_methods.learning import predict

FRAME = make_patients(900, 1200).round(3)
SITES = dict(zip(("berlin", "lyon", "porto"), split_unevenly(FRAME), strict=True))


@pytest.fixture(scope="module")
def training_federation(tmp_path_factory):
    with ProcessFederation(tmp_path_factory.mktemp("training")) as federation:
        for site, table in SITES.items():
            rows = table.itertuples(index=False)
            federation.add_site(site, rows, ",".join(table), allow_exact=True, budget={"epsilon": 1e4})
        federation.wait_until_online()
        yield federation


def start_training(federation, analysis, until_round):
    id = federation.client.submit(analysis | {"patient": None}).id
    federation.approve_request(id)
    federation.wait_until(lambda: federation.client.status(id).rounds >= until_round, f"round {until_round}")
    assert federation.client.status(id).is_open
    return id


def wait_for_predictions(federation, id, output_directory):
    outcome = federation.client.wait(id)
    assert outcome.status == "completed", outcome.error
    federation.client.save(outcome, output_directory)
    return outcome, predict(output_directory / "model.safetensors", FRAME).to_numpy()


def test_hub_and_node_restart_does_not_change_result(training_federation, tmp_path):
    analysis = make_training_analysis(algorithm="scaffold", rounds=60, sites_per_round=2, patience=60)
    id = start_training(training_federation, analysis, until_round=30)
    training_federation.restart("hub")
    training_federation.restart("lyon")
    outcome, resumed = wait_for_predictions(training_federation, id, tmp_path)
    expected, file = run_training(analysis, SITES, min_cohort=5)
    assert resumed == pytest.approx(predict(file, FRAME).to_numpy(), abs=1e-12)
    assert outcome.result["history"] == expected.result["history"]


def test_private_training_resumes_within_budget_and_supports_warm_start(training_federation, tmp_path):
    id = start_training(training_federation, make_training_analysis(epsilon=8, rounds=100), until_round=25)
    training_federation.restart("hub")
    outcome, private = wait_for_predictions(training_federation, id, tmp_path)
    assert outcome.rounds <= 103 and len(outcome.result["history"]) == 10
    assert np.abs(private - predict(run_training(make_training_analysis(), SITES)[1], FRAME)).mean() < 0.05

    warm_start = make_training_analysis(
        epsilon=8, start_from="model.safetensors", rounds=3, sites_per_round=1, learning_rate=1e-9
    )
    (file := tmp_path / "again.yaml").write_text(yaml.safe_dump(warm_start | {"patient": None}))
    id = run_cli("run", file, "--detach", env={"WARDSTAR_KEY": training_federation.key}).stdout.strip()
    training_federation.approve_request(id)
    outcome, continued = wait_for_predictions(training_federation, id, tmp_path / "again")
    assert continued == pytest.approx(private, abs=1e-6) and outcome.result["drift"]["now"]["auc"] > 0.6
    assert any("asks 2 sites, not 1" in warning for warning in outcome.warnings)


def test_training_continues_after_site_dropout(training_federation, tmp_path):
    params = {"algorithm": "scaffold", "rounds": 70, "test_share": 0, "l2": 0}
    id = start_training(
        training_federation, make_training_analysis(**params) | {"deadline": 4, "dropouts": 1}, until_round=4
    )
    training_federation.kill("porto")
    outcome, predicted = wait_for_predictions(training_federation, id, tmp_path)
    assert outcome.sites == ["berlin", "lyon"] and any("without porto" in warning for warning in outcome.warnings)
    expected = predict(
        run_training(make_training_analysis(test_share=0, l2=0), [SITES["berlin"], SITES["lyon"]])[1], FRAME
    )
    assert np.abs(predicted - expected).mean() < 0.01


def test_example_prints_scores_and_writes_model_and_report(tmp_path):
    examples = requirements.REPOSITORY_ROOT / "examples"
    sites = [part for site in sorted(examples.glob("sites/*.csv")) for part in ("--site", site)]
    assert "rmse" in run_cli("simulate", examples / "train.yaml", *sites, "--out", tmp_path).stdout
    assert "Loss by round" in (tmp_path / "report.html").read_text() and (tmp_path / "model.safetensors").exists()
