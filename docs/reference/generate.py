"""Generate the reference pages from the code: `python docs/reference/generate.py [OUTPUT_DIRECTORY]`."""

import inspect
import re
import sys
from pathlib import Path
from typing import Literal, get_args, get_origin
from unittest.mock import MagicMock

from pydantic import SecretStr
from tables import SchemaTables, describe_type, format_code, format_contents, format_table, split_default_and_meaning
from typer.core import TyperGroup

from wardstar.engine.registry import get_method, is_built_in_module, list_method_names
from wardstar.spec.analysis import Analysis, Study
from wardstar.studies.study_file import StudyFile
from wardstar_cli.main import _LazyCommandGroup
from wardstar_hub.address import Address
from wardstar_hub.api import nodes, operation, research, rounds
from wardstar_hub.api.app import build_app
from wardstar_hub.console import oidc_settings
from wardstar_hub.settings import HubSettings, get_variable_name
from wardstar_node.config.node_config import NodeConfig
from wardstar_node.datasets.dictionaries import DictionaryFile

NOTICE = "<!-- Written by `python docs/reference/generate.py`. Change the code, and run that. -->"
_PLACEHOLDERS = {int: "N", float: "N", Path: "PATH"}


def collect_commands(group=None, prefix=""):
    """Return every leaf command under `group`, keyed by its name after `wardstar`."""
    group = group or _LazyCommandGroup("wardstar_cli", "wardstar")
    commands = {}
    for verb in group.list_commands(None):
        command, name = group.get_command(None, verb), prefix + verb
        commands |= collect_commands(command, f"{name} ") if isinstance(command, TyperGroup) else {name: command}
    return commands


def generate_cli_page():
    """Yield the Markdown blocks of the command-line reference."""
    yield "# The `wardstar` command"
    all_commands = collect_commands()
    directory_options = {
        name: parameter
        for name, command in all_commands.items()
        for parameter in command.params
        if "--dir" in parameter.opts
    }
    yield "Each takes `--help`, and `wardstar --version` prints the version."
    for party in ("hub", "node"):
        option = directory_options[f"{party} serve"]
        assert all(name in directory_options for name in all_commands if name.startswith(party))
        yield f"Every `{party}` command takes `--dir PATH`, by default `{option.envvar}` or `{option.show_default}`."
    groups = {}
    for name in all_commands:
        groups.setdefault(name.rpartition(" ")[0], []).append(name)
    yield "\n".join(f"- {format_contents(names)}" for names in groups.values())
    for name, command in all_commands.items():
        yield f"## {name}"
        yield from _split_help_paragraphs(command)
        if parameters := [parameter for parameter in command.params if parameter is not directory_options.get(name)]:
            yield format_table(["Takes", "Default", "Meaning"], map(_build_parameter_row, parameters))


def _split_help_paragraphs(command):
    return [" ".join(paragraph.split()) for paragraph in inspect.cleandoc(command.help).split("\n\n")]


def _build_parameter_row(parameter):
    if parameter.param_type_name == "argument":
        usage = (parameter.metavar or parameter.name.upper()) + ("..." if parameter.nargs < 0 else "")
    elif parameter.is_flag:
        usage = ", ".join(parameter.opts + parameter.secondary_opts)
    else:
        annotation = parameter.type_descriptor.annotation
        choices = get_args(annotation) if get_origin(annotation) is Literal else ()
        usage = f"{parameter.opts[0]} {parameter.metavar or '|'.join(choices) or _PLACEHOLDERS.get(annotation, 'TEXT')}"
    default, meaning = split_default_and_meaning(
        None if parameter.default is False else parameter.default, parameter.help, parameter.required
    )
    default_text = parameter.show_default if isinstance(parameter.show_default, str) else default
    return format_code(usage), default_text, meaning + (f" Or set `{parameter.envvar}`." if parameter.envvar else "")


def generate_analysis_page():
    """Yield the Markdown blocks of the reference for analysis and study files."""
    yield "# Analysis and study files"
    yield (
        "[Analyses](../analyses.md), [cohorts](../cohorts.md) and [studies](../studies.md) explain these, and "
        "[methods](methods.md) lists the `params`. An unknown field is an error."
    )
    fields = SchemaTables(named_models=["Condition"])
    yield "## An analysis"
    yield from fields.generate_sections(Analysis.model_json_schema())
    yield "## A study"
    yield from fields.generate_sections(StudyFile.model_json_schema(), "A study's ")


def generate_methods_page():
    """Yield the Markdown blocks of the reference for built-in methods."""
    yield "# Methods and their params"
    installed_methods = {name: get_method(name) for name in list_method_names()}
    built_in_methods = {
        name: method for name, method in installed_methods.items() if is_built_in_module(method.run.__module__)
    }
    yield format_contents(built_in_methods)
    fields = SchemaTables(external_links={"Condition": "analysis.md#condition", "ScriptSettings": "../scripts.md"})
    for name, method in built_in_methods.items():
        yield f"## {name}"
        yield method.summary
        yield from fields.generate_sections(method.params.model_json_schema())


def generate_node_page():
    """Yield the Markdown blocks of the reference for node.yaml and dictionaries."""
    yield "# A node's configuration"
    yield (
        "[Running a node](../steward.md) and [data sources](../sources.md) explain these. Relative paths start from "
        "the node's directory. An unknown field is an error."
    )
    fields = SchemaTables(named_models=["Secret"])
    yield "## node.yaml"
    yield from fields.generate_sections(NodeConfig.model_json_schema())
    yield "## A dictionary"
    yield "`dictionaries/DATASET.yaml` describes a dataset for the [catalogue](../catalogue.md)."
    yield from fields.generate_sections(DictionaryFile.model_json_schema(), "A dictionary's ")


def generate_hub_page():
    """Yield the Markdown blocks of the reference for the hub's settings."""
    yield "# A hub's configuration"
    yield (
        "[Operations](../operations.md) explains these. Each is a variable, and most are also a flag of "
        "[`wardstar hub serve`](cli.md#hub-serve), which wins: `WARDSTAR_HUB_S3_BUCKET` is `--s3-bucket`. "
        "A *secret* has no flag and is never logged. It can be read from a file instead, which the variable with "
        "`_FILE` added names."
    )
    flags = {parameter.opts[0]: parameter for parameter in collect_commands()["hub serve"].params}
    rows = []
    for name, field in HubSettings.model_json_schema()["properties"].items():
        if HubSettings.model_fields[name].annotation == SecretStr | None:
            rows.append(
                (
                    format_code(get_variable_name(name)),
                    "*secret*",
                    *split_default_and_meaning(None, field["description"]),
                )
            )
        else:
            flag = flags[f"--{name.replace('_', '-')}"]
            rows.append(
                (format_code(get_variable_name(name)), describe_type(field), _build_parameter_row(flag)[1], flag.help)
            )
    yield format_table(["Variable", "Type", "Default", "Meaning"], rows)
    yield "## OpenID Connect"
    yield "For signing in to the [console](../console.md#openid-connect)."
    schema = oidc_settings.OidcSettings.model_json_schema()
    yield format_table(
        ["Variable", "Type", "Default", "Meaning"], SchemaTables().generate_rows(schema, format_name=_get_oidc_variable)
    )


def _get_oidc_variable(name):
    return oidc_settings.OIDC_ENV_PREFIX + name.upper()


def generate_rest_page():
    """Yield the Markdown blocks of the REST API reference."""
    hub = MagicMock(address=Address("https://localhost", None))  # The routes do not depend on the address.
    schema = build_app(hub).openapi()
    yield "# REST API"
    yield (
        "[The API](../api.md) explains tokens, events, errors and limits, and a hub serves all of this at "
        "`/openapi.json`. A researcher sees only their own analyses and studies."
    )
    external_links = {
        "Analysis": "analysis.md#an-analysis",
        "Study": "analysis.md#a-study",
        "Dictionary": "node.md#a-dictionary",
    }
    fields = SchemaTables(
        named_models=schema["components"]["schemas"],
        external_links=external_links,
        definitions=schema["components"]["schemas"],
    )
    for module in (research, operation, nodes, rounds):
        yield f"## {module.router.tags[0].capitalize()}"
        yield module.__doc__
        rows = [_build_route_row(route, schema, fields) for route in module.router.routes]
        yield format_table(["Route", "Roles", "Takes", "Gives", "Does"], rows)
    yield "## Bodies"
    yield f"An error is a {fields.describe_field_type({'$ref': 'Problem'})}."
    yield f"Of a study file's fields, the API takes {', '.join(map(format_code, Study.model_fields))}."
    yield from fields.generate_pending_sections()


def _build_route_row(route, schema, fields):
    (http_method,) = route.methods
    route_schema = schema["paths"][route.path][http_method.lower()]
    status, response = min(route_schema["responses"].items())

    def describe_content(part):
        media, body = next(iter(part.get("content", {}).items()), ("", {}))
        return (
            fields.describe_field_type(body["schema"])
            if media == "application/json" and body.get("schema")
            else format_code(media)
        )

    inputs = [describe_content(route_schema.get("requestBody", {}))]
    for parameter in route_schema.get("parameters", ()):
        if parameter["in"] == "query":
            inputs.append(format_code(f"?{parameter['name']}={parameter['schema'].get('default', '')}"))
        elif parameter["in"] == "header":
            inputs.append(format_code(parameter["name"].title()))
    # The schema only says that a route requires a token, so read the roles from its authorization dependency.
    roles = [
        role for dependency in route.dependant.dependencies for role in getattr(dependency.call, "allowed_roles", ())
    ]
    assert bool(roles) == ("security" in route_schema), route.path
    return (
        format_code(f"{http_method} {route.path}"),
        ", ".join(roles) or "no token",
        ", ".join(filter(None, inputs)),
        f"{status} {describe_content(response)}".strip(),
        re.sub(r"\s+", " ", route_schema["description"]),
    )


def write_pages(output_directory):
    """Write all reference pages and their index to `output_directory`."""
    generators = {
        "cli.md": generate_cli_page,
        "analysis.md": generate_analysis_page,
        "methods.md": generate_methods_page,
        "node.md": generate_node_page,
        "hub.md": generate_hub_page,
        "rest.md": generate_rest_page,
    }
    pages = {name: list(generate_page()) for name, generate_page in generators.items()}
    links = "\n".join(f"- [{title.removeprefix('# ')}]({name})" for name, (title, *_) in pages.items())
    for name, parts in (pages | {"README.md": ["# Reference", links]}).items():
        (output_directory / name).write_text("\n\n".join([NOTICE, *parts]) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write_pages(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
