"""SQL on FHIR v2 ViewDefinitions, compiled once and then run on each resource."""

from wardstar.views.loading import bundled_view, list_bundled_names, load_view
from wardstar.views.view import Column, View, compile_view

__all__ = ["Column", "View", "bundled_view", "compile_view", "list_bundled_names", "load_view"]
