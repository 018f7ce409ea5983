import numpy as np
import pandas as pd
import pytest

from support import requirements
from wardstar import simulate
from wardstar.errors import InvalidInputError
from wardstar_methods.learning import predict

RNG = np.random.default_rng(1)
FRAME = pd.DataFrame(
    {
        "age": RNG.integers(20, 90, 400),
        "sex": RNG.choice(["female", "male"], 400),
        "ward": RNG.choice(["a", "b", "c"], 400),
        "died": RNG.integers(0, 2, 400),
    }
)
VARIABLES = {"age": {"range": [0, 100]}, "sex": {"levels": ["female", "male"]}, "ward": {"levels": ["a", "b"]}}
ANALYSIS = {
    "method": "train",
    "variables": VARIABLES | {"died": {"levels": [0, 1]}},
    "params": {"model": "logistic", "target": "died", "features": list(VARIABLES), "rounds": 3},
    "privacy": "exact",
}


@pytest.fixture
def output_directory(tmp_path):
    simulate(ANALYSIS, [FRAME[:200], FRAME[200:]], out=tmp_path)
    return tmp_path


def test_unseen_level_gets_no_prediction(output_directory):
    rows = pd.DataFrame({"age": [39, "50", "?", 39, 39], "sex": [*["male"] * 3, "F", "male"], "ward": [*"aaaac"]})
    with pytest.warns(UserWarning) as caught:
        assert predict(output_directory, rows).isna().tolist() == [False, False, True, True, False]
    assert [str(warning.message)[:24] for warning in caught] == ["1 rows get no prediction", '1 rows count as "other",']
    with pytest.raises(InvalidInputError, match="pandas or Arrow"):
        predict(output_directory, "patients.csv")


def test_new_result_archives_previous_model(output_directory):
    model = (output_directory / "model.safetensors").read_bytes()
    (output_directory / "notes.txt").touch()
    simulate({"method": "count", "privacy": "exact"}, [FRAME], out=output_directory)
    assert (output_directory / "earlier/1/model.safetensors").read_bytes() == model
    assert {path.name for path in output_directory.iterdir()} == {
        "count.csv",
        "earlier",
        "notes.txt",
        "outcome.json",
        "report.html",
    }


def test_modified_source_with_same_layers_is_refused(tmp_path):
    requirements.require_module("torch")
    source = "from torch import nn\ndef model(): return nn.Sequential(nn.Linear(7, 2), nn.ReLU(), nn.Linear(2, 1))\n"
    (code := tmp_path / "model.py").write_text(source)
    simulate(ANALYSIS | {"params": ANALYSIS["params"] | {"model": str(code), "rounds": 1}}, [FRAME], out=tmp_path)
    known = FRAME[FRAME.ward != "c"]
    assert predict(tmp_path, known, code=code).notna().all()
    code.write_text(source.replace("ReLU", "Tanh"))
    with pytest.raises(InvalidInputError, match="differs from the source that was trained"):
        predict(tmp_path, known, code=code)
