"""A template for Star scripts, so that a test gives only the lines that differ."""

from textwrap import indent

TEMPLATE = """\
from flame.star import StarAggregator, StarAnalyzer, StarLocalDPModel

class Analyzer(StarAnalyzer):
    def analysis_method(self, data, aggregator_results):
{analyze}

class Aggregator(StarAggregator):
    def aggregation_method(self, analysis_results):
{aggregate}

    def has_converged(self, result, last_result):
        return {converged}

{extra}
if __name__ == "__main__":
    StarLocalDPModel(Analyzer, Aggregator, **{settings!r})
"""
COUNT_QUERY = "Patient?_summary=count"


def build_star_script(
    analyze=f"return data[0][{COUNT_QUERY!r}]['total']",
    aggregate="return sum(analysis_results)",
    converged="True",
    extra="",
    **settings,
):
    return TEMPLATE.format(
        analyze=indent(analyze, " " * 8),
        aggregate=indent(aggregate, " " * 8),
        converged=converged,
        extra=extra,
        settings={"data_type": "fhir", "query": COUNT_QUERY} | settings,
    )
