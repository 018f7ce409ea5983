"""The model and tester classes of FLAME's proxy pattern."""

from collections.abc import Mapping, Sequence
from typing import Any

from wardstar.errors import ScriptError
from wardstar.star.models import StarModel
from wardstar.star.party import parse_settings
from wardstar.star.proxies import (
    Proxy,
    ProxyAggregator,
    ProxyAnalyzer,
    ProxyMappingFunction,
    ProxyScript,
    round_robin_analyzer_to_proxy_mapping,
)
from wardstar.star.settings import DEFAULT_MAX_ROUNDS
from wardstar.star.tester import run_locally

_SCRIPT_FIELDS = (
    "analyzer",
    "proxy",
    "aggregator",
    "analyzer_kwargs",
    "proxy_kwargs",
    "aggregator_kwargs",
    "mapping_method",
)


class ProxyModel(StarModel):
    """An exact analysis with proxies. The constructor runs it on the hub that you are logged in to."""

    def __init__(
        self,
        analyzer: type[ProxyAnalyzer],
        proxy: type[Proxy],
        aggregator: type[ProxyAggregator],
        data_type: str,
        query: str | list[str] | None = None,
        num_proxy_nodes: int = 1,
        simple_analysis: bool = True,
        output_type: str | list[str] = "str",
        multiple_results: bool = False,
        filename: str | list[str] | None = None,
        stream_log_level: int = 20,
        mapping_method: ProxyMappingFunction = round_robin_analyzer_to_proxy_mapping,
        analyzer_kwargs: dict[str, Any] | None = None,
        proxy_kwargs: dict[str, Any] | None = None,
        aggregator_kwargs: dict[str, Any] | None = None,
        test_mode: bool = False,
        test_kwargs: dict[str, Any] | None = None,
        *,
        max_rounds: int = DEFAULT_MAX_ROUNDS,
    ) -> None:
        self._run_script(_build_proxy_script(locals()), test_mode, test_kwargs or {})


class ProxyModelTester:
    """A local test of a proxy script. The constructor runs it with one analyzer per entry of `data_splits`."""

    def __init__(
        self,
        data_splits: Sequence[Any],
        analyzer: type[ProxyAnalyzer],
        proxy: type[Proxy],
        aggregator: type[ProxyAggregator],
        data_type: str,
        node_roles: list[str] | None = None,
        query: str | list[str] | None = None,
        num_proxy_nodes: int = 1,
        simple_analysis: bool = True,
        output_type: str | list[str] = "str",
        multiple_results: bool = False,
        filename: str | list[str] | None = None,
        stream_log_level: int = 20,
        mapping_method: ProxyMappingFunction = round_robin_analyzer_to_proxy_mapping,
        analyzer_kwargs: dict[str, Any] | None = None,
        proxy_kwargs: dict[str, Any] | None = None,
        aggregator_kwargs: dict[str, Any] | None = None,
        *,
        max_rounds: int = DEFAULT_MAX_ROUNDS,
    ) -> None:
        if set(node_roles or ()) - {"default"}:
            raise ScriptError("each of data_splits is an analyzer's, with the role 'default'")
        self.result = run_locally(_build_proxy_script(locals()), data_splits, None)


def _build_proxy_script(arguments: Mapping[str, Any]) -> ProxyScript:
    return ProxyScript(settings=parse_settings(arguments), **{name: arguments[name] for name in _SCRIPT_FIELDS})
