"""FLAME's proxy pattern, under the import path that its scripts use."""

from wardstar.star.proxies import Proxy, ProxyAggregator, ProxyAnalyzer
from wardstar.star.proxy_models import ProxyModel, ProxyModelTester

__all__ = ["Proxy", "ProxyAggregator", "ProxyAnalyzer", "ProxyModel", "ProxyModelTester"]
