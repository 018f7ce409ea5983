"""The lists of FHIR types, against the models of fhir.resources.

The lists are written out because importing every model takes seconds, and because they also cover R4 and R5.
"""

import importlib
import pkgutil

import pytest
from fhir.resources import R4B
from fhir.resources.R4B.element import Element
from fhir.resources.R4B.quantity import Quantity
from fhir.resources.R4B.resource import Resource

from wardstar.views import datatypes

R5_TYPES = {"Availability", "ExtendedContactDetail"}
UNSUPPORTED_TYPES = {
    "Element",
    "ElementDefinition",
    "MarketingStatus",
    "Population",
    "ProdCharacteristic",
    "ProductShelfLife",
}
"""No choice element has one of these types."""


@pytest.fixture(scope="module")
def models():
    modules = (
        importlib.import_module(f"{R4B.__name__}.{module.name}") for module in pkgutil.iter_modules(R4B.__path__)
    )
    members = (member for module in modules for member in vars(module).values())
    return {member for member in members if isinstance(member, type) and issubclass(member, Element | Resource)}


def list_type_names(models, base):
    """Return the names of the subclasses of `base` that have their own module, unlike a resource's nested elements."""
    return {
        model.__name__
        for model in models
        if issubclass(model, base) and model.__module__.endswith(f".{model.__name__.lower()}")
    }


def test_every_concrete_resource_type_is_listed(models):
    assert list_type_names(models, Resource) - datatypes.RESOURCE_TYPES == {"Resource", "DomainResource"}


def test_complex_and_quantity_types_match(models):
    assert list_type_names(models, Element) - UNSUPPORTED_TYPES == datatypes.COMPLEX_TYPES - R5_TYPES
    assert list_type_names(models, Quantity) == set(datatypes.QUANTITY_TYPES)


def test_every_choice_element_and_its_types_are_listed(models):
    choices = {
        (name, field.alias.removeprefix(name))
        for model in models
        for field in model.model_fields.values()
        if (name := (field.json_schema_extra or {}).get("one_of_many"))
    }
    assert {("value", "Quantity"), ("deceased", "DateTime")} <= choices
    assert {name for name, _ in choices} <= datatypes.CHOICE_ELEMENTS
    assert {suffix for _, suffix in choices} <= datatypes.TYPE_BY_SUFFIX.keys()
