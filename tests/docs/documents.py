"""Validation of YAML and JSON blocks with the loader that their fields indicate."""

from contextlib import suppress

from support.requirements import REPOSITORY_ROOT
from wardstar import simulate
from wardstar.api.catalogue import Dictionary
from wardstar.api.schemas import Problem
from wardstar.document import parse_json, parse_yaml, validate_document
from wardstar.engine.registry import get_method, list_method_names
from wardstar.errors import InvalidInputError
from wardstar.outcome import Outcome
from wardstar.simulation.dummy_events import generate_dummy_dataset
from wardstar.spec.analysis import Analysis
from wardstar.studies.study_file import read_study
from wardstar.views import compile_view
from wardstar_node.config.datasets import DatasetSettings
from wardstar_node.config.node_config import NodeConfig
from wardstar_node.datasets.dictionaries import DictionaryFile


def validate_yaml_block(block):
    document = parse_yaml(block.text.encode())
    if block.text.startswith("# examples/"):
        assert document == parse_yaml((REPOSITORY_ROOT / block.text.split()[1]).read_bytes()), (
            "it differs from that file"
        )
    if "analyses" in document:
        read_study(document).build_specification()
    elif "method" in document:
        analysis = validate_document(Analysis, document)
        if not block.file:  # A block with a file name is run by its page's commands instead.
            simulate_on_dummy_data(analysis)
    elif "reviewed" in document:
        validate_document(DictionaryFile, document)
    elif document.keys() <= Analysis.model_fields.keys():
        validate_document(Analysis, {"method": "count"} | document)
        assert "params" not in document or any(
            _accepts_params(name, document["params"]) for name in list_method_names()
        )
    elif document.keys() <= DatasetSettings.model_fields.keys():
        validate_document(DatasetSettings, document)
    else:
        validate_document(NodeConfig, {"noise_by": "hub"} | document)


def _accepts_params(method, params):
    with suppress(InvalidInputError):
        return validate_document(get_method(method).params, params)


def simulate_on_dummy_data(analysis, **options):
    """Assert that `analysis` completes on two sites of dummy patients."""
    source_variables = {
        name: variable.model_dump() for name, variable in analysis.variables.items() if name not in analysis.derive
    }
    dictionary = validate_document(Dictionary, {"variables": source_variables})
    sites = {f"site{seed}": generate_dummy_dataset(dictionary, analysis, 2000, "id", [seed]) for seed in (1, 2)}
    assert simulate(analysis.model_copy(update={"patient": "id"}), sites, seed=1, **options).status == "completed"


def validate_json_block(block):
    document = parse_json(block.text.encode())
    if "resource" in document:
        compile_view(document)
    else:
        response_model = Problem if "detail" in document else Outcome
        round_tripped = response_model.model_validate(document).model_dump(mode="json", exclude_unset=True)
        assert round_tripped == document, "the hub answers with other fields"
