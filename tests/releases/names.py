"""The names that a release promises to keep, as the current code defines them."""

import json
import pkgutil
import re
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

import msgspec
from prometheus_client.metrics import MetricWrapperBase

from support.requirements import REPOSITORY_ROOT
from wardstar.errors import RefusalCode
from wardstar_hub import metrics
from wardstar_hub.api.app import build_app
from wardstar_hub.store.audit import AuditAction as HubAuditAction
from wardstar_node.store.audit import AuditAction as NodeAuditAction

NAMES_FILE = "names.json"
RELEASED_NAMES = {path.parent.name: path for path in sorted(Path(__file__).parent.glob(f"*/{NAMES_FILE}"))}


def list_steps():
    entries = entry_points(group="wardstar.methods")
    return {
        f"{entry.name} {step.wire_name}"
        for entry in entries
        if entry.module.startswith("wardstar_methods.")
        for step in entry.load().steps
    }


def list_struct_fields():
    """Return the encoded field names of each struct, in order, since the request digest covers the order."""
    modules = [
        import_module(module.name)
        for package in ("wardstar", "wardstar_node", "wardstar_methods")
        for module in pkgutil.walk_packages(import_module(package).__path__, f"{package}.")
        if "Struct" in Path(module.module_finder.find_spec(module.name).origin).read_text()
    ]
    return {
        " ".join(value.__struct_encode_fields__)
        for module in modules
        for value in vars(module).values()
        if isinstance(value, msgspec.StructMeta) and value.__module__ == module.__name__
    }


def list_routes():
    """Return each route with its operation id, which is also its `route` label in the metrics."""
    paths = build_app(mock.MagicMock(url="https://hub.example")).openapi()["paths"]
    return {
        f"{verb.upper()} {path} {operation['operationId']}"
        for path, operations in paths.items()
        for verb, operation in operations.items()
    }


def list_metrics():
    return {
        " ".join([value._name, *value._labelnames])
        for value in vars(metrics).values()
        if isinstance(value, MetricWrapperBase)
    }


def list_reference_names(directory=REPOSITORY_ROOT / "docs/reference"):
    """Return each argument, option, field and choice in the reference's tables, after its page and heading.

    tests/docs checks that the reference matches the code.
    """
    names = set()
    for page in directory.glob("*.md"):
        heading = ""
        for line in page.read_text(encoding="utf-8").splitlines():
            if line.startswith("#"):
                heading = line.lstrip("# ")
                if page.stem in ("cli", "methods") and line.startswith("## "):
                    names.add(f"{page.stem}: {heading}")
            elif line.startswith("| `"):
                name, type_cell, *_ = line.removeprefix("| ").replace(r"\|", "|").split(" | ")
                name = name.strip("`")
                if page.stem == "cli":  # Such as `--yes, -y`, `--out DIR` or `--noise-by hub|sites`.
                    flags, _, placeholder = name.replace(", -", ",-").partition(" ")
                    choices = placeholder.split("|") if "|" in placeholder else []
                    names |= {f"cli: {heading}: {flag}" for flag in flags.split(",")}
                    names |= {f"cli: {heading}: {flags} = {choice}" for choice in choices}
                elif " " not in name:  # `list_routes` covers the routes.
                    names.add(f"{page.stem}: {heading}: {name}")
                    names |= {f"{page.stem}: {heading}: {name} = {value}" for value in re.findall("`(.+?)`", type_cell)}
    return names


def list_environment_variables(directory=REPOSITORY_ROOT / "docs/reference"):
    return {name for page in directory.glob("*.md") for name in re.findall(r"WARDSTAR_\w+", page.read_text("utf-8"))}


NAME_LISTERS = {
    "steps": list_steps,
    "struct_fields": list_struct_fields,
    "routes": list_routes,
    "metrics": list_metrics,
    "hub_audit_actions": lambda: set(HubAuditAction),
    "node_audit_actions": lambda: set(NodeAuditAction),
    "refusal_codes": lambda: set(RefusalCode),
    "reference": list_reference_names,
    "environment_variables": list_environment_variables,
}


def collect_names():
    """Return the content of names.json for a new release. The hand-written `python` names are those of earlier ones."""
    python_names = {name for path in RELEASED_NAMES.values() for name in json.loads(path.read_text())["python"]}
    return {kind: sorted(list_names()) for kind, list_names in NAME_LISTERS.items()} | {"python": sorted(python_names)}
