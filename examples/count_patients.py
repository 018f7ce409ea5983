"""A FLAME Star script: the number of patients at all sites, with Laplace noise."""

from flame.star import StarAggregator, StarAnalyzer, StarLocalDPModel

QUERY = "Patient?_summary=count"


class CountHere(StarAnalyzer):
    def analysis_method(self, data, aggregator_results):
        return data[0][QUERY]["total"]


class AddUp(StarAggregator):
    def aggregation_method(self, analysis_results):
        return sum(analysis_results)

    def has_converged(self, result, last_result):
        return True


if __name__ == "__main__":
    # One patient changes the count by one, so the sensitivity is 1.
    StarLocalDPModel(CountHere, AddUp, data_type="fhir", query=QUERY, epsilon=1.0, sensitivity=1.0)
