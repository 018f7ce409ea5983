"""FLAME's Star pattern, under the import path that its scripts use."""

from wardstar.star.models import StarLocalDPModel, StarModel
from wardstar.star.roles import StarAggregator, StarAnalyzer
from wardstar.star.tester import StarModelTester

__all__ = ["StarAggregator", "StarAnalyzer", "StarLocalDPModel", "StarModel", "StarModelTester"]
