"""The base classes that a script extends."""

from typing import Any

from wardstar.star.flame_api import Flame


class StarNode:
    """The state that every role has. FLAME defines the attribute names."""

    _role: str

    def __init__(self, flame: Flame) -> None:
        if flame.get_role() != self._role:
            raise ValueError(f"{type(self).__name__} needs the role {self._role!r}, not {flame.get_role()!r}")
        self.flame = flame
        self.id = flame.get_id()
        self.role = flame.get_role()
        self.partner_node_ids = flame.get_participant_ids()
        self.num_iterations = 0
        self.latest_result: Any = None
        self.finished = False

    def node_finished(self) -> None:
        """Mark this party as finished. Called on the aggregator, it ends the analysis after the current round."""
        self.finished = True

    def should_checkpoint(self) -> bool:
        """Return whether to save this party's state after the current round."""
        return False


class StarAnalyzer(StarNode):
    """The part of a script that runs at each site, on that site's data."""

    _role = "default"

    def analysis_method(self, data: Any, aggregator_results: Any) -> Any:
        """Return this site's result, given its `data` and the previous aggregate. Subclasses override this."""
        return None


class StarAggregator(StarNode):
    """The part of a script that runs at the hub, on the sites' results."""

    _role = "aggregator"
    delta_criteria: Any = False

    def aggregation_method(self, analysis_results: list[Any]) -> Any:
        """Combine the sites' results into this round's aggregate. Subclasses override this."""
        return None

    def has_converged(self, result: Any, last_result: Any) -> Any:
        """Return whether to stop, given the current and the previous aggregate. The first round's answer is ignored."""
        return None
