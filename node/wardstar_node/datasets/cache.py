"""The table cache of each of the node's datasets."""

import hashlib
import shutil
from pathlib import Path

from wardstar.data.cache import TableCache
from wardstar_node.config.datasets import DatasetSettings
from wardstar_node.sources.registry import load_views, open_source

CACHE_DIRECTORY = "cache"
CACHE_FORMAT_VERSION = 2
"""Increment this when a code change makes the same source produce different tables or derived values."""


class DatasetCache(TableCache):
    """The cached tables of the dataset `name`, which expire as its setting `refresh` says."""

    def __init__(self, node_directory: Path, name: str, settings: DatasetSettings) -> None:
        super().__init__(
            get_cache_directory(node_directory, name, settings),
            open_source(settings, node_directory),
            load_views(settings, node_directory),
            settings.max_age_seconds,
            is_enabled=settings.refresh != "always",
        )


def get_cache_directory(node_directory: Path, name: str, settings: DatasetSettings) -> Path:
    """Return the cache directory of the dataset `name`, whose name includes a digest of `settings`."""
    cache_key = f"{CACHE_FORMAT_VERSION} {settings.model_dump_json(exclude={'refresh'})}"
    return node_directory / CACHE_DIRECTORY / f"{name}-{hashlib.sha256(cache_key.encode()).hexdigest()[:16]}"


def delete_unused_caches(node_directory: Path, datasets: dict[str, DatasetSettings]) -> None:
    """Delete the cache directories that belong to none of `datasets` under their current settings."""
    used_directories = {
        get_cache_directory(node_directory, name, settings)
        for name, settings in datasets.items()
        if settings.refresh != "always"
    }
    for directory in set((node_directory / CACHE_DIRECTORY).glob("*")) - used_directories:
        shutil.rmtree(directory, ignore_errors=True)
