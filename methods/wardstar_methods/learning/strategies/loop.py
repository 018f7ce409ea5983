"""The hub's training loop for any model and strategy: history, early stopping and checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from pydantic import BaseModel

from wardstar.engine.federation import Federation
from wardstar.errors import AnalysisFailedError
from wardstar.exhibits import Chart, Series
from wardstar_methods.learning.params import TrainingSettings
from wardstar_methods.learning.strategies.local_training import Vector

_CHECKPOINT_INTERVAL_ROUNDS = 10
"""A checkpoint costs about as much as one round's release, and limits the journal and a replay to this many rounds."""
_MAX_PROGRESS_POINTS = 200
_MAX_FAILED_ROUNDS = 5


class HistoryEntry(BaseModel):
    """The metrics of one evaluated round."""

    round: int
    loss: float | None = None
    """The loss on the validation split if early stopping is enabled, and otherwise on the test split."""
    noise: float | None = None
    """The standard deviation of the privacy noise in `loss`."""
    training_loss: float | None = None
    """The mean loss over the last round's batches. Only an exact analysis reports it."""
    divergence: float | None = None
    """The root mean square distance of the sites' models (in fedsgd, gradients) from their average."""


class Strategy(Protocol):
    """The hub's side of a federated optimisation algorithm."""

    state: dict[str, Any]
    """All state that persists between rounds. It is checkpointed, so it must be serialisable in the wire format."""

    def run_round(self, weights: Vector, round: int) -> None:
        """Run one round, and update `weights` in place."""

    def collect_metrics(self, weights: Vector) -> dict[str, float | None]:
        """Return the fields of a HistoryEntry for the latest round."""


@dataclass(frozen=True)
class TrainedModel:
    """The weights and history that the training loop produced."""

    weights: Vector
    history: list[HistoryEntry]
    round: int
    """The round after which the model had these weights."""


def run_rounds(
    federation: Federation,
    settings: TrainingSettings,
    initialize_weights: Callable[[], Vector],
    build_strategy: Callable[[Vector], Strategy],
    plan: Any,
    checkpoint: dict[str, Any] | None,
    losses_differ: bool = False,
) -> TrainedModel:
    """Run the training rounds, and return the final weights or, with early stopping, the best ones.

    `plan` is state that the caller computed before the first round. It is checkpointed, and is available as
    `checkpoint["plan"]` after a restart.
    """
    state = (
        _make_writable(checkpoint)
        if checkpoint
        else {"plan": plan, "round": 0, "weights": initialize_weights(), "history": []}
    )
    weights, history = state["weights"], state["history"]
    strategy = build_strategy(weights)
    strategy.state.update(state.get("strategy", {}))
    state["strategy"] = strategy.state
    for round in range(state["round"] + 1, settings.rounds + 1):
        strategy.run_round(weights, round)
        state["round"] = round
        if round % settings.evaluate_every == 0 or round == settings.rounds:
            history.append(entry := {"round": round, **strategy.collect_metrics(weights)})
            loss = entry.get("loss")
            progress_line = f"round {round} of {settings.rounds}" + ("" if loss is None else f": loss {loss:.4g}")
            thinned_history = history[:: -(1 + len(history) // _MAX_PROGRESS_POINTS)][::-1]
            federation.progress(progress_line, build_loss_chart(thinned_history, losses_differ))
            if settings.patience and loss is not None:
                if "best" not in state or loss < state["best"]["loss"]:
                    state.pop("best", None)  # Free it before copying, so that at most two models are in memory.
                    state["best"] = {"loss": loss, "round": round, "weights": weights.copy()}
                elif round - state["best"]["round"] >= settings.patience:
                    break
        if round % _CHECKPOINT_INTERVAL_ROUNDS == 0:
            federation.checkpoint(state)
    selected = state.get("best", state)
    return TrainedModel(selected["weights"], [HistoryEntry(**entry) for entry in history], selected["round"])


def record_failures(
    federation: Federation,
    settings: TrainingSettings,
    state: dict[str, Any],
    round: int,
    any_failed: bool,
    any_trained: bool,
) -> None:
    """Track rejected site updates in the strategy's `state`, and warn on the first one.

    Raise AnalysisFailedError once all updates were rejected in `_MAX_FAILED_ROUNDS` rounds (or in all, if there are
    fewer) with no success in between.
    """
    if any_failed and not state.get("has_failed"):
        state["has_failed"] = True
        federation.warn(
            f"In round {round}, and perhaps later, a site's update was not finite or was too large, and was "
            "left out. A lower `learning_rate` may help."
        )
    state["fruitless"] = 0 if any_trained else state.get("fruitless", 0) + int(any_failed)
    if state["fruitless"] >= min(_MAX_FAILED_ROUNDS, settings.rounds):
        raise AnalysisFailedError("training diverged at every site; lower `learning_rate`")


def build_loss_chart(history: list[dict[str, Any]], losses_differ: bool = False) -> Chart:
    """Return a chart of the held-out and training losses by round.

    With `losses_differ`, the labels name the two loss functions, so that the gap is not mistaken for overfitting.
    """
    rounds = [float(entry["round"]) for entry in history]
    labels = ("held out: the standard loss", "training: your own loss") if losses_differ else ("held out", "training")
    curves = dict(zip(labels, ("loss", "training_loss"), strict=True))
    series = [Series(label=label, x=rounds, y=[entry.get(key) for entry in history]) for label, key in curves.items()]
    if all(entry.get("noise") for entry in history):
        series[0].low = [max(entry["loss"] - 2 * entry["noise"], 0) for entry in history]
        series[0].high = [entry["loss"] + 2 * entry["noise"] for entry in history]
    nonempty_series = [curve for curve in series if any(value is not None for value in curve.y)]
    return Chart(kind="line", title="Loss by round", x_label="round", y_label="loss", series=nonempty_series)


def _make_writable(state: Any) -> Any:
    """Replace the read-only arrays in `state` with writable copies, one at a time to limit peak memory."""
    if isinstance(state, dict):
        for name in state:
            state[name] = _make_writable(state[name])
    return np.require(state, requirements="W") if isinstance(state, np.ndarray) else state
