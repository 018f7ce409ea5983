"""The schemas of analysis files and studies."""

lazy from wardstar.spec.variables import Column

__all__ = ["Column"]
