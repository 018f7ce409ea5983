"""Check that every wire name, stored name, metric label and documented name of a release still works."""

import inspect
import json
from annotationlib import Format, get_annotations
from importlib import import_module

import pytest

from releases.names import NAME_LISTERS, RELEASED_NAMES, collect_names

INTERNAL_MODULES = {
    "Cohort": "wardstar.method",
    "Federation": "wardstar.method",
    "Flame": "wardstar.star.flame_api",
    "LocalQueryContext": "wardstar.method",
    "Release": "wardstar.method",
    "StudyOutcome": "wardstar.studies.runner",
}
"""The current module of each class whose instances the docs show without an import path."""


def read_names(release):
    return json.loads(RELEASED_NAMES[release].read_text())


def resolve_owner(path):
    """Return the module or class that holds `path`, such as `wardstar:Client.save`, and the attribute's name."""
    module_name, _, qualified_name = path.rpartition(":")
    class_name, _, attribute = qualified_name.rpartition(".")
    module = import_module(module_name or INTERNAL_MODULES[class_name])
    return getattr(module, class_name) if class_name else module, attribute


def has_attribute(owner, attribute):
    """Return whether `owner` has `attribute`, or is a class whose instances have it."""
    return hasattr(owner, attribute) or any(
        attribute in {*getattr(base, "__static_attributes__", ()), *get_annotations(base, format=Format.FORWARDREF)}
        for base in getattr(owner, "__mro__", ())
    )


def assert_accepts_parameters(function, parameters):
    """Check that `parameters`, such as `a, b, *, c`, can be passed by keyword, and those before `*` also in order."""
    positional, _, keyword_only = parameters.partition("*")
    positional_names, keyword_names = (part.replace(",", " ").split() for part in (positional, keyword_only))
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    actual = {name: parameter.kind for name, parameter in signature.parameters.items() if name != "self"}
    assert list(actual.items())[: len(positional_names)] == [
        (name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in positional_names
    ]
    assert set(keyword_names) - {*actual, *getattr(function, "model_fields", ())} == set()


@pytest.mark.parametrize("release", RELEASED_NAMES)
@pytest.mark.parametrize("kind", NAME_LISTERS)
def test_released_names_are_unchanged(release, kind):
    expected = read_names(release)[kind]
    assert expected
    assert set(expected) - NAME_LISTERS[kind]() == set()


@pytest.mark.parametrize("name", sorted({name for release in RELEASED_NAMES for name in read_names(release)["python"]}))
def test_documented_python_name_works(name):
    path, _, parameters = name.removesuffix(")").partition("(")
    owner, attribute = resolve_owner(path)
    assert has_attribute(owner, attribute)
    if parameters:
        assert_accepts_parameters(getattr(owner, attribute), parameters)


def test_names_of_a_new_release_include_all_released_names():
    collected = json.loads(json.dumps(collect_names()))
    for release in RELEASED_NAMES:
        assert all(set(names) <= set(collected[kind]) for kind, names in read_names(release).items())
