"""A method other than `star` can run scripts through the `Script` hooks."""

from dataclasses import dataclass

import pytest

from wardstar.document import Section
from wardstar.engine import registry
from wardstar.engine.in_memory import build_simulated_federation
from wardstar.engine.validation import ValidatedAnalysis, load_script
from wardstar.errors import InvalidInputError, SiteRefusedError
from wardstar.method import Method
from wardstar.privacy.accounting import PureDpCost
from wardstar.privacy.laplace import Laplace
from wardstar.report.descriptions import describe_methods
from wardstar.serialization import wire
from wardstar.spec.analysis import Analysis, Budget

EPSILON = 0.5


class ConstantParams(Section):
    script: str
    settings: dict[str, int] | None = None


@dataclass(frozen=True)
class ConstantScript:
    """The hooks that the engine calls, for a language whose source is the number of rounds."""

    source: str
    max_rounds: int
    round_epsilon = EPSILON

    @classmethod
    def load(cls, params, runner):
        return cls(params.script, int(params.script))

    @classmethod
    def from_params(cls, params):
        return cls(params.script, params.settings["rounds"])

    def resolve_analysis(self, analysis, *, hub_is_trusted=True):
        params = {"script": self.source, "settings": {"rounds": self.max_rounds}}
        return analysis.model_copy(update={"params": params, "privacy": Budget(epsilon=EPSILON * self.max_rounds)})

    def validate_analysis(self, analysis):
        if analysis.dropouts:
            raise InvalidInputError.for_field("dropouts", "must be 0")


def gather_sum(federation, params=None):
    return federation.gather(None, lambda results: sum(map(wire.decode, results)), Laplace(EPSILON, 1e-6))


@pytest.fixture(autouse=True)
def install_method(monkeypatch):
    method = Method("A constant.", "a constant", ConstantParams, gather_sum, script=ConstantScript)
    monkeypatch.setattr(registry, "load_method", {"constant": method}.get)
    yield
    registry.get_method.cache_clear()


def submit_script(**fields):
    analysis = Analysis(method="constant", params={"script": "2"}, sites=["a", "b"], **fields)
    return ValidatedAnalysis.validate_analysis(load_script(analysis, runner=None).resolve_analysis(analysis))


def build_federation():
    return build_simulated_federation(submit_script(), dict.fromkeys("ab", lambda broadcast: wire.dumps(21)))


def test_registry_recognizes_script_methods():
    assert registry.is_script_method("constant")
    assert not registry.is_script_method("unknown")


def test_cost_comes_from_the_script():
    assert submit_script().max_cost == (PureDpCost(EPSILON), 2)


def test_script_validates_the_analysis():
    with pytest.raises(InvalidInputError, match="must be 0"):
        submit_script(dropouts=1)


def test_outcome_reports_a_script_with_a_declared_sensitivity():
    outcome, _ = build_federation().run()
    assert outcome.result == pytest.approx(42, abs=0.01)
    assert (outcome.privacy.epsilon, outcome.privacy.sensitivity) == (EPSILON, "declared")
    assert outcome.provenance.script_source == "2"
    assert "ran an approved script" in describe_methods(outcome)


def test_sites_refuse_rounds_beyond_the_script_limit():
    federation = build_federation()
    gather_sum(federation)
    gather_sum(federation)
    with pytest.raises(SiteRefusedError):
        gather_sum(federation)
