"""FLAME's proxy pattern. Wardstar has no nodes without data, so proxies run in the aggregator's process."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any

from wardstar.errors import ScriptError
from wardstar.star.flame_api import AGGREGATOR, Flame, PartyContext, get_node_id, list_proxy_names
from wardstar.star.party import Party, ScriptDefinition, decode_writable, instantiate_node, require_subclass
from wardstar.star.roles import StarAggregator, StarAnalyzer, StarNode

ProxyMappingFunction = Callable[[list[str], list[str]], dict[str, str]]


class ProxyAnalyzer(StarAnalyzer):
    """An analyzer whose result goes to the proxy with the node id `proxy_id`."""

    proxy_id: str


class Proxy(StarNode):
    """An intermediate aggregator for the results of the analyzers in `analyzer_ids`."""

    _role = "proxy"
    analyzer_ids: list[str]
    latest_aggregator_result: Any = None

    def proxy_aggregation_method(self, analysis_results: list[Any]) -> Any:
        """Combine the assigned analyzers' results into one value for the aggregator. Subclasses override this."""
        return None


class ProxyAggregator(StarAggregator):
    """An aggregator that receives one result from each proxy."""

    analyzer_ids: list[str]
    proxy_ids: list[str]


def round_robin_analyzer_to_proxy_mapping(proxies: list[str], analyzers: list[str]) -> dict[str, str]:
    """Map the sorted analyzer ids to the sorted proxy ids in rotation."""
    return dict(zip(sorted(analyzers), cycle(sorted(proxies))))


@dataclass(frozen=True)
class ProxyScript(ScriptDefinition):
    """A script with a proxy class and a function that assigns analyzers to proxies."""

    proxy: type[Proxy]
    proxy_kwargs: dict[str, Any] | None
    mapping_method: ProxyMappingFunction

    def __post_init__(self) -> None:
        require_subclass(self.analyzer, ProxyAnalyzer)
        require_subclass(self.proxy, Proxy)
        require_subclass(self.aggregator, ProxyAggregator)

    def create_party(self, context: PartyContext, storage: Path, data: Any = None, *, testing: bool = False) -> Party:
        """Instantiate the party that `context` identifies. The aggregator's party also runs all proxies."""
        context = replace(context, proxy_count=self.settings.num_proxy_nodes)
        return _ProxyParty(self, context, storage, data, testing=testing)


class _ProxyParty(Party):
    def __init__(self, script: ProxyScript, context: PartyContext, storage: Path, data: Any, *, testing: bool) -> None:
        super().__init__(script, context, storage, data, testing=testing)
        self._analyzer_ids = [get_node_id(site) for site in sorted(context.sites)]
        names_by_id = {get_node_id(name): name for name in list_proxy_names(context.proxy_count)}
        self._proxy_by_analyzer = script.mapping_method(list(names_by_id), list(self._analyzer_ids))
        if (
            self._proxy_by_analyzer.keys() != set(self._analyzer_ids)
            or set(self._proxy_by_analyzer.values()) != names_by_id.keys()
        ):
            raise ScriptError("mapping_method must give each analyzer one proxy, and each proxy an analyzer")
        self._proxies: list[Proxy] = []
        if context.party != AGGREGATOR:
            self._node.proxy_id = self._proxy_by_analyzer[self._node.id]
            return
        self._node.analyzer_ids, self._node.proxy_ids = list(self._analyzer_ids), list(names_by_id)
        for proxy_id, name in names_by_id.items():
            flame = Flame(replace(context, party=name), storage / proxy_id)
            flame.logged_errors = self._flame.logged_errors
            self._proxies.append(proxy := instantiate_node(script.proxy, flame, script.proxy_kwargs))
            proxy.analyzer_ids = [
                analyzer for analyzer in self._analyzer_ids if self._proxy_by_analyzer[analyzer] == proxy_id
            ]

    def aggregate(self, results: list[bytes]) -> Any:
        by_analyzer = dict(zip(self._analyzer_ids, results, strict=True))
        for proxy in self._proxies:
            assigned_results = [decode_writable(by_analyzer[analyzer]) for analyzer in proxy.analyzer_ids]
            proxy.latest_result = proxy.proxy_aggregation_method(assigned_results)
            proxy.num_iterations += 1
        return self._node.aggregation_method([deepcopy(proxy.latest_result) for proxy in self._proxies])

    def check_convergence(self, released: bytes) -> bool:
        for proxy in self._proxies:
            proxy.latest_aggregator_result = [decode_writable(released)]
        return super().check_convergence(released)

    def _decode_broadcast(self, broadcast: bytes) -> Any:
        """Decode the aggregate and wrap it in a list, as FLAME does in the proxy pattern.

        Return None in the first round.
        """
        return [decode_writable(broadcast)] if self._node.num_iterations else None
