"""The interface through which a method queries the sites. It hides the transport, the noise and the accounting."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from pydantic_core import to_jsonable_python

from wardstar.engine.aggregation import BufferAggregator, SumAggregator
from wardstar.engine.coordinator import Coordinator, Round
from wardstar.engine.local_query import LocalStep
from wardstar.engine.messages import DEFAULT_MIN_COHORT, RoundRequest
from wardstar.engine.outcome_metadata import build_guarantee, build_provenance
from wardstar.engine.script import Aggregator
from wardstar.engine.step import Step
from wardstar.errors import AnalysisFailedError
from wardstar.exhibits import Chart, Exhibit
from wardstar.outcome import Outcome
from wardstar.privacy.fixed_point import dequantize
from wardstar.privacy.laplace import Laplace
from wardstar.privacy.layouts import FixedPointArray, Layout
from wardstar.privacy.mechanisms import Score, add_noise, select_candidate
from wardstar.privacy.noise import NoiseSource
from wardstar.privacy.secure_sum import allocate_share, verify_and_strip_checksum
from wardstar.serialization import wire
from wardstar.typing import Floats


@dataclass(frozen=True)
class Release:
    """A released sum, with its noise variance and the sites that contributed to it."""

    fixed_point_values: FixedPointArray
    scale: float
    variance: float
    """The variance of the noise in each entry."""
    sites: list[str]

    @cached_property
    def values(self) -> Floats:
        """The sum as float64."""
        return self.astype(np.float64)

    def astype(self, dtype: DTypeLike) -> NDArray[Any]:
        """Return the sum converted from fixed point to `dtype`."""
        return dequantize(self.fixed_point_values, self.scale, dtype)


class Federation:
    """The sites of one analysis, as a method sees them.

    `share` is the fraction of the analysis's budget that a call spends. All shares add up to at most 1.
    """

    def __init__(self, coordinator: Coordinator, noise: NoiseSource, aggregator: Aggregator | None = None) -> None:
        self.aggregator = aggregator
        self.on_progress: Callable[[str, Chart | None], None] = lambda line, curve: None
        self.uploads: Mapping[str, Path] = {}
        self.is_simulation = False
        self.noise_by = coordinator.noise_by
        self.min_sites = max(participant.policy.min_sites for participant in coordinator.participants.values())
        self.analysis = coordinator.job.analysis
        self.variables = self.analysis.variables
        self.exact = coordinator.job.privacy_filter is None
        self.min_cohort = max(participant.policy.min_cohort for participant in coordinator.participants.values())
        reserved_rounds = (participant.reserved_rounds for participant in coordinator.participants.values())
        self.granted_rounds = min(filter(None, reserved_rounds), default=None)
        self._coordinator = coordinator
        self._noise = noise
        self._has_guarantee = True
        self._warnings: list[str] = []
        self._exhibits: list[Exhibit] = []
        self._files: dict[str, bytes] = {}

    @property
    def sites(self) -> list[str]:
        """The names of the participating sites, without those that have dropped out."""
        return [site for site in self._coordinator.participants if site not in self._coordinator.lost_sites]

    @property
    def sites_with_estimates(self) -> list[str]:
        """The participating sites whose stewards allow per-site estimates."""
        return [site for site in self.sites if self._coordinator.participants[site].policy.site_estimates]

    @property
    def rounds(self) -> int:
        """The number of completed rounds."""
        return self._coordinator.round_count

    def sum(
        self,
        step: Step,
        argument: Any = None,
        *,
        share: float,
        sites: Collection[str] | None = None,
        sample_rate: float = 1.0,
    ) -> Release:
        """Release the sum of the patients' contributions to `step`, with noise unless the analysis is exact.

        `sites` restricts the round to those sites. A `sample_rate` below 1 sums a Poisson sample of the patients.
        """
        layout = step.layout(self.variables, step.parse_argument(argument))
        return self._run_secure_sum("sum", step, argument, layout, share, sites, sample_rate)

    def variance_of(
        self, layout: Layout, share: float, sample_rate: float = 1.0, sites: Collection[str] | None = None
    ) -> float:
        """Return the per-entry noise variance that `sum()` would add for `layout` at budget fraction `share`.

        Spends no budget.
        """
        round = Round(
            "sum", "", None, _make_buffer_aggregator, lambda request, responses: None, share, sample_rate, sites
        )
        return self._coordinator.preview_request(round).choose_encoding(layout).variance

    def select(
        self,
        step: Step,
        argument: Any = None,
        *,
        score: Score,
        sensitivity: float,
        share: float,
        sites: Collection[str] | None = None,
    ) -> int:
        """Return the index that the exponential mechanism selects from `score` of the exact sum of `step`.

        `sensitivity` bounds one patient's effect on a score. The hub sees the exact sum, so raise AnalysisFailedError
        in a private analysis in which the sites add the noise.
        """
        if self._coordinator.noise_by == "sites" and not self.exact:
            raise AnalysisFailedError(
                "this method shows the hub an exact sum, so it needs `noise_by: hub` at every site"
            )
        layout = step.layout(self.variables, step.parse_argument(argument))

        def release_choice(request: RoundRequest, responses: SumAggregator) -> int:
            total = dequantize(verify_and_strip_checksum(responses.total), request.choose_encoding(layout).scale)
            return select_candidate(score(total), sensitivity, request.privacy_parameter, self._noise)

        round = Round(
            "select", step.wire_name, argument, _make_sum_aggregator_factory(layout), release_choice, share, sites=sites
        )
        return int(self._coordinator.run_round(round))

    def local(
        self,
        step: LocalStep,
        argument: Any = None,
        *,
        share: float,
        sites: Collection[str] | None = None,
        summed: bool = False,
        sample_rate: float = 1.0,
        repeats: int = 1,
    ) -> Any:
        """Run a local step at each site, and return its outputs as a dict by site or, if `summed`, as one Release.

        Each site makes its output private by itself. The step may call `sampled_sum` up to `repeats` times.
        """
        if summed:
            if step.layout is None:
                raise ValueError("a local step needs a layout for its outputs to be summed")
            layout = step.layout(self.variables, step.parse_argument(argument))
            return self._run_secure_sum("local_sum", step, argument, layout, share, sites, sample_rate, repeats)

        def release_outputs(request: RoundRequest, responses: BufferAggregator) -> dict[str, Any]:
            return {site: wire.decode(answer) for site, answer in responses.answers.items()}

        round = Round(
            "local",
            step.wire_name,
            argument,
            _make_buffer_aggregator,
            release_outputs,
            share,
            sample_rate,
            sites,
            repeats,
        )
        return self._coordinator.run_round(round)

    def gather(self, argument: Any, combine: Callable[[list[bytearray]], Any], laplace: Laplace | None) -> Any:
        """Run the approved script at every site, and release `combine` of the encoded results, perturbed by `laplace`.

        Raise AnalysisFailedError if `laplace` is None in a private analysis.
        """
        if laplace is None and not self.exact:
            raise AnalysisFailedError("a private script's every round must be noised")

        def release_combined(request: RoundRequest, responses: BufferAggregator) -> Any:
            combined = combine(list(responses.answers.values()))
            return laplace.perturb_result(combined, self._noise) if laplace else combined

        return self._coordinator.run_round(
            Round("gather", "script", argument, _make_buffer_aggregator, release_combined)
        )

    def perturb(self, value: Any, laplace: Laplace) -> Any:
        """Return `value` with Laplace noise. The result is journalled, so a replay draws no new noise."""
        return self.remember(lambda: laplace.perturb_result(value, self._noise))

    def remember[T](self, decide: Callable[[], T]) -> T:
        """Call `decide` and journal its result, so that a replay gets the same value and sends the same requests."""
        decision: T = self._coordinator.journal_decision(decide)
        return decision

    def seed(self) -> int:
        """Return a journalled 56-bit seed for the method's randomness. It must not be used for privacy noise."""
        return self.remember(lambda: int.from_bytes(np.packbits(self._noise.sample_bernoulli(0.5, 56)).tobytes()))

    def checkpoint(self, state: Any) -> None:
        """Store `state`, which `resume` returns after a restart in place of a replay from the first round."""
        self._coordinator.write_checkpoint([self._warnings, state])

    def resume(self) -> Any:
        """Return the state of the last checkpoint, or None. A method that writes checkpoints must call this first."""
        self._warnings, state = self._coordinator.restore_checkpoint() or (self._warnings, None)
        return state

    def file(self, reference: str) -> bytes:
        """Return the content of an uploaded file, given the value of a param that `Method.files` lists."""
        return self.uploads[reference].read_bytes()

    def require_cohort(self, patients: float) -> None:
        """Raise AnalysisFailedError if the analysis is exact and `patients` is below the sites' minimum cohort size."""
        if self.exact and patients < self.min_cohort:
            raise AnalysisFailedError(
                f"an exact result needs at least {self.min_cohort} patient(s) at these sites, and there are fewer; "
                "widen the cohort, or give an epsilon"
            )
        if self.exact and patients < DEFAULT_MIN_COHORT:
            self.warn(f"By default, nodes refuse an exact result on fewer than {DEFAULT_MIN_COHORT} patients.")

    def forgo_privacy(self, reason: str) -> None:
        """Remove the privacy guarantee from the outcome, for a baseline that violates it, and warn with `reason`.

        Raise AnalysisFailedError outside a simulation.
        """
        if not self.is_simulation:
            raise AnalysisFailedError(f"{reason}, so it runs only in `wardstar simulate`")
        self._has_guarantee = False
        self.warn(f"This result is not private: {reason}.")

    def progress(self, line: str, curve: Chart | None = None) -> None:
        """Show a progress message, and optionally a chart, to the researcher while the analysis runs."""
        self.on_progress(line, curve)

    def warn(self, message: str) -> None:
        """Add a warning to the outcome."""
        self._warnings.append(message)

    def show(self, *exhibits: Exhibit) -> None:
        """Add tables, charts or paragraphs to the outcome."""
        self._exhibits += exhibits

    def attach(self, name: str, content: bytes) -> None:
        """Add a file called `name` to the outcome."""
        self._files[name] = content

    def run(self) -> tuple[Outcome, dict[str, bytes]]:
        """Run the analysis's method to completion, and return the outcome and the content of its files by name."""
        result = to_jsonable_python(self._coordinator.job.run_method(self), inf_nan_mode="null")
        if lost_sites := self._coordinator.lost_sites:
            self.warn(f"The analysis went on without {', '.join(lost_sites)}, which stopped answering.")
        outcome = Outcome(
            status="completed",
            method=self.analysis.method,
            sites=self.sites,
            rounds=self.rounds,
            privacy=build_guarantee(self._coordinator) if self._has_guarantee else None,
            warnings=self._warnings,
            result=result,
            provenance=build_provenance(self._coordinator),
            exhibits=self._exhibits,
            files=list(self._files),
        )
        return outcome, self._files

    def _run_secure_sum(
        self,
        call: str,
        step: Step | LocalStep,
        argument: Any,
        layout: Layout,
        share: float,
        sites: Collection[str] | None,
        sample_rate: float,
        repeats: int = 1,
    ) -> Release:
        def release_sum(request: RoundRequest, responses: SumAggregator) -> list[Any]:
            encoding, total = request.choose_encoding(layout), verify_and_strip_checksum(responses.total)
            if encoding.draw_count and request.colluders is None:
                add_noise(total, encoding, self._noise)
            return [total, encoding.scale, encoding.variance, request.sites]

        round = Round(
            call,
            step.wire_name,
            argument,
            _make_sum_aggregator_factory(layout),
            release_sum,
            share,
            sample_rate,
            sites,
            repeats,
        )
        return Release(*self._coordinator.run_round(round))


def _make_sum_aggregator_factory(layout: Layout) -> Callable[[RoundRequest], SumAggregator]:
    return lambda request: SumAggregator(
        request.sites, allocate_share(layout.width, request.choose_encoding(layout).dtype)
    )


def _make_buffer_aggregator(request: RoundRequest) -> BufferAggregator:
    return BufferAggregator(request.sites)
