import pytest

from flame.proxy import Proxy, ProxyAggregator, ProxyAnalyzer, ProxyModelTester
from flame.star import StarAnalyzer
from support.federation import build_script_analysis
from wardstar import simulate
from wardstar.errors import InvalidInputError, ScriptError

PROXY_SCRIPT = """
from flame.proxy import Proxy, ProxyAggregator, ProxyAnalyzer, ProxyModel

class Count(ProxyAnalyzer):
    def analysis_method(self, data, aggregator_results):
        return self.proxy_id, data[0]["Patient?_summary=count"]["total"]

class Subtotal(Proxy):
    def proxy_aggregation_method(self, analysis_results):
        assert {proxy for proxy, _ in analysis_results} == {self.id}
        return sum(count for _, count in analysis_results)

class Total(ProxyAggregator):
    def aggregation_method(self, proxy_results):
        return [len(proxy_results), sum(proxy_results)]

ProxyModel(Count, Subtotal, Total, "fhir", "Patient?_summary=count", 2)
"""


class AccumulatingAnalyzer(ProxyAnalyzer):
    def analysis_method(self, data, aggregator_results):
        assert self.proxy_id in self.partner_node_ids
        return data + (aggregator_results[0] if self.num_iterations else 0)


class WeightedProxy(Proxy):
    def __init__(self, flame, weight=1):
        super().__init__(flame)
        self.weight = weight

    def proxy_aggregation_method(self, analysis_results):
        assert self.latest_aggregator_result == ([200] if self.num_iterations else None)
        assert len(analysis_results) == len(self.analyzer_ids)
        return self.weight * sum(analysis_results)


class SumAggregator(ProxyAggregator):
    def aggregation_method(self, analysis_results):
        assert (len(analysis_results), len(self.proxy_ids), len(self.analyzer_ids)) == (2, 2, 4)
        return sum(analysis_results)

    def has_converged(self, result, last_result):
        return True


def run_proxy_tester(analyzer=AccumulatingAnalyzer, **options):
    return ProxyModelTester(
        [10, 20, 30, 40], analyzer, WeightedProxy, SumAggregator, "s3", **{"num_proxy_nodes": 2} | options
    )


def test_the_aggregator_gets_one_value_from_each_proxy(capsys):
    assert run_proxy_tester().result == 100
    assert capsys.readouterr().out == "Final result: 100\n"


def test_aggregate_is_wrapped_in_a_list_as_in_flame():
    assert run_proxy_tester(simple_analysis=False, proxy_kwargs={"weight": 2}).result == 2 * (100 + 4 * 200)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"num_proxy_nodes": 5}, "5 proxies need as many sites"),
        ({"mapping_method": lambda proxies, analyzers: dict.fromkeys(analyzers, proxies[0])}, "each proxy an analyzer"),
        ({"analyzer": StarAnalyzer}, "extends ProxyAnalyzer"),
    ],
)
def test_invalid_proxy_configuration_is_reported(options, expected_message):
    with pytest.raises((InvalidInputError, ScriptError), match=expected_message):
        run_proxy_tester(**options)


def test_proxy_script_runs_in_simulation_and_on_nodes_with_a_warning(federation):
    for site, patient_count in {"porto": 5, "berlin": 6, "lyon": 7}.items():
        federation.add_site(site, [(id, 40) for id in range(patient_count)], allow_exact=True)
    federation.wait_until_online()
    simulated = simulate(
        build_script_analysis(PROXY_SCRIPT), [federation.directory / f"{site}.csv" for site in federation.sites]
    )
    for outcome in (simulated, federation.run(build_script_analysis(PROXY_SCRIPT))):
        assert outcome.result == [2, 18]
        assert "proxies ran at the hub" in outcome.warnings[-1]
