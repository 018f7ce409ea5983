import json
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.federation import build_mean_analysis, run_cli
from wardstar import simulate
from wardstar.api.catalogue import CatalogueEntry, Description
from wardstar.document import parse_yaml, validate_document
from wardstar.errors import InvalidInputError
from wardstar_node.datasets.dictionaries import DictionaryFile, collect_published_dictionaries, read_reviewed_dictionary
from wardstar_node.datasets.dictionary_inference import infer_dictionary as draft


def infer_dictionary(columns, patient=None):
    text = draft(pa.table(columns), patient, min_cohort=5)
    return text, validate_document(DictionaryFile, parse_yaml(text.encode())).variables


def test_draft_excludes_ids_rare_levels_outliers_and_free_text():
    columns = {
        "id": [f"p{n % 100}" for n in range(200)],
        "ward": ["Rare" if n % 100 < 9 else " A" for n in range(200)],
        "weight": [*map(str, np.linspace(52, 98, 199)), "312"],
        "name": [f"Name{n}" for n in range(200)],
    }
    text, variables = infer_dictionary(columns, "id")
    assert variables == {"ward": Description(levels=["a"]), "weight": Description(range=(50, 100))}
    assert not re.search('rare"|312|name0', text.lower())


@given(st.lists(st.text(max_size=6) | st.floats().map(str), min_size=1, max_size=40), st.integers(1, 12))
def test_draft_of_any_values_is_valid_and_unreviewed(values, repeat_count):
    text, _ = infer_dictionary({"x": values * repeat_count})
    assert not validate_document(DictionaryFile, parse_yaml(text.encode())).reviewed


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ({"range": [120, 500], "unit": "mg/dL"}, []),
        ({"range": [2, 15], "unit": "mmol/L"}, ["units differ", "ranges do not overlap"]),
        ({"range": [0, 600], "missing": [0]}, ["missing codes differ"]),
        ({"levels": ["low", "high"]}, ["a number at some sites and a category at others"]),
    ],
)
def test_coding_disagreements_are_detected(other, expected):
    assert (
        CatalogueEntry(
            "chol", {"a": Description(range=(100, 600), unit="mg/dL"), "b": Description(**other)}
        ).disagreements
        == expected
    )


def test_dictionary_workflow_from_draft_to_simulation_on_dummy_files(federation, tmp_path):
    federation.add_site("berlin", [(n, 20 + n % 60, "Male" if n % 2 else "female") for n in range(200)], "id,age,sex")
    federation.add_site("lyon", [(n, 30 + n % 50, n % 2 + 1, "++") for n in range(200)], "id,age,sex,protein")
    federation.wait_until_online()
    run_cli("login", federation.key)
    paths = {site: tmp_path / site / "dictionaries/patients.yaml" for site in federation.sites}
    for site in paths:
        federation.run_node_command(site, "describe", "patients")
    assert "exists; edit it" in federation.run_node_command("lyon", "describe", "patients", check=False).stderr
    assert "no site publishes" in run_cli("dummy", "patients", check=False).stderr

    for path in paths.values():
        path.write_text(path.read_text().replace("reviewed: false", "reviewed: true"))
    federation.wait_until(lambda: all(site.dictionaries for site in federation.client.sites()), "the dictionaries")
    sites_output = run_cli("sites").stdout
    assert re.search(r"sex +female, male +berlin", sites_output)
    assert "the codings of `sex` disagree: levels differ" in sites_output
    assert "`protein` is not published by berlin" in sites_output
    assert "`age`" not in sites_output
    assert "rare level" not in json.dumps(json.loads(run_cli("sites", "--json").stdout))

    files = run_cli("dummy", "patients", "--out", tmp_path / "dummy").stdout.split()
    assert [name.rpartition("/")[2] for name in files] == ["berlin.csv", "lyon.parquet"]
    female_ages = pd.read_csv(files[0]).query("sex == 'female'").age
    assert female_ages.dropna().isin(range(20, 81)).all()
    simulated = simulate(build_mean_analysis(where={"sex": "female"}, privacy="exact", patient="id"), files)
    assert simulated.result["estimate"] == pytest.approx(female_ages.mean())

    paths["lyon"].write_text("reviewed: true\nvariables: {age: {range: [9, 1]}}")
    federation.wait_until(lambda: not federation.client.sites()[1].dictionaries, "the withdrawal")
    assert "FAIL  dictionary patients" in federation.run_node_command("lyon", "doctor", check=False).stdout
    actions = [entry.action for entry in federation.open_node("lyon").audit.iter_entries()]
    assert actions[-2:] == ["published a dictionary", "withdrew a dictionary"]


def test_a_dictionary_that_the_hub_would_refuse_is_not_published(tmp_path):
    # `missing: 0` is normalized to a list, which takes the dictionary over the hub's limit on values.
    entries = [f"  v{n}: {{levels: [{','.join(map(str, range(9996)))}], missing: 0}}" for n in range(10)]
    (path := tmp_path / "a.yaml").write_text("\n".join(["reviewed: true", "variables:", *entries]))
    with pytest.raises(InvalidInputError, match=r"a\.yaml.*100,000 values"):
        read_reviewed_dictionary(path)


def test_unreadable_dictionary_directory_publishes_nothing(federation, tmp_path):
    federation.add_site("berlin", [(1, 40)], "id,age")
    # Opening this link fails as a root-owned directory would, even when the tests run as root.
    (tmp_path / "berlin/dictionaries").symlink_to("x" * 300)
    assert collect_published_dictionaries(federation.open_node("berlin")) == {}
