"""FLAME's functions that assign analyzers to proxies, under the import path that its scripts use."""

from wardstar.star.proxies import round_robin_analyzer_to_proxy_mapping

__all__ = ["round_robin_analyzer_to_proxy_mapping"]
