"""The result of a training run, and its tables, charts and methods paragraph."""

from collections.abc import Iterator

from pydantic import BaseModel

from wardstar.exhibits import Cell, Chart, Exhibit, Paragraph, Series, Table
from wardstar.method import Variables
from wardstar_methods.learning.drift import Drift
from wardstar_methods.learning.params import TrainingSettings, TrainParams
from wardstar_methods.learning.scores import Scores
from wardstar_methods.learning.strategies.loop import HistoryEntry, build_loss_chart
from wardstar_methods.shared.dates import format_date_cells

_METRICS = ("auc", "accuracy", "rmse", "mae", "r2", "loss")
_MODEL_LABELS = {
    "linear": "A linear regression",
    "logistic": "A logistic regression",
    "softmax": "A softmax regression",
    "mlp": "A multilayer perceptron",
    "factorisation": "A matrix factorisation",
}
_ALGORITHM_LABELS = {
    "fedavg": "FedAvg",
    "fedprox": "FedProx",
    "fedavgm": "FedAvgM",
    "fedadam": "FedAdam",
    "scaffold": "SCAFFOLD",
}


class TrainingResult(BaseModel):
    """The result of the `train` method."""

    patients: int
    rows: int
    """The number of training rows. Like `patients`, it is noisy unless the analysis is exact."""
    parameters: int
    settings: TrainingSettings | None
    kept_round: int
    """The round whose weights were released: the last one, or the best one if `patience` is set."""
    history: list[HistoryEntry]
    test: Scores | None
    drift: Drift | None


def build_outputs(
    params: TrainParams, variables: Variables, result: TrainingResult, exact: bool, losses_differ: bool
) -> Iterator[Exhibit]:
    """Yield the tables, charts and methods paragraph for `result`.

    `losses_differ` says that training used a custom loss while evaluation used the standard one.
    """
    yield _build_test_table(params, result, exact, losses_differ)
    if result.drift:
        columns = ["column", "then", "now", "shift", "unit", "noise", "drifted"]
        rows: list[list[Cell]] = []
        for column_shift in result.drift.columns:
            means: list[Cell] = [column_shift.then, column_shift.now]
            means = (
                format_date_cells(variables[column_shift.column], means) if column_shift.column in variables else means
            )
            rows.append(
                [
                    column_shift.column,
                    *means,
                    column_shift.shift,
                    column_shift.unit,
                    column_shift.noise,
                    "yes" if column_shift.drifted else "no",
                ]
            )
        yield Table(name="drift", title="Drift since the earlier model", columns=columns, rows=rows)
    if (loss_curves := build_loss_chart([entry.model_dump() for entry in result.history], losses_differ)).series:
        yield loss_curves
    if any(entry.divergence is not None for entry in result.history):
        rounds, distances = zip(*((float(entry.round), entry.divergence) for entry in result.history), strict=True)
        series = [Series(x=list(rounds), y=list(distances))]
        label = "distance of the sites from their average"
        yield Chart(kind="line", title="Divergence between sites", x_label="round", y_label=label, series=series)
    if result.test and len(groups := result.test.calibration) > 1:
        predicted = [group.predicted for group in groups]
        series = [
            Series(label="model", x=predicted, y=[group.observed for group in groups]),
            Series(label="perfect", x=predicted, y=list(predicted)),
        ]
        if not exact:
            series[0].low = [max(group.observed - 2 * group.noise, 0) for group in groups]
            series[0].high = [min(group.observed + 2 * group.noise, 1) for group in groups]
        yield Chart(kind="line", title="Calibration", x_label="predicted risk", y_label="observed share", series=series)
    yield Paragraph(text=" ".join(_describe_methods(params, result, exact)))


def _build_test_table(params: TrainParams, result: TrainingResult, exact: bool, losses_differ: bool) -> Table:
    scores = {"value": result.test}
    if result.drift:
        earlier_scores = {"earlier model, then": result.drift.then, "earlier model, now": result.drift.now}
        scores = earlier_scores | (scores if result.settings else {})
    rows: list[list[Cell]] = []
    for metric in _METRICS:
        values: list[Cell] = [getattr(model_scores, metric, None) for model_scores in scores.values()]
        noise = [] if exact else [result.test.noise.get(metric) if result.test else None]
        if any(value is not None for value in values):
            rows.append([metric, *values, *noise])
    qualifier = "" if exact else "about "
    note = f"Trained on {qualifier}{result.patients:,} patients with {result.rows:,} rows. " if result.settings else ""
    note += f"Tested on {qualifier}{result.test.rows:,} rows." if result.test else "There is no test."
    if result.test and losses_differ:
        note += (
            f" The loss is the {'cross-entropy' if result.test.rmse is None else 'mean squared error'}, not your own."
        )
    title = f"Held-out test of the {params.model} model of {params.target}"
    return Table(name="test", title=title, columns=["measure", *scores, *["noise"] * (not exact)], rows=rows, note=note)


def _describe_methods(params: TrainParams, result: TrainingResult, exact: bool) -> Iterator[str]:
    model = f"{_MODEL_LABELS.get(params.model, 'A PyTorch model')} of {params.target} on {', '.join(params.features)}"
    settings = result.settings
    if settings is None:
        yield f"{model}, trained earlier, was evaluated without further training."
    elif settings.algorithm == "fedsgd":
        yield f"{model} was trained for {result.kept_round} rounds by Adam on the gradient summed over all sites."
    else:
        yield (
            f"{model} was trained for {result.kept_round} rounds by {_ALGORITHM_LABELS[settings.algorithm]}, with "
            f"{settings.local_epochs} local epoch(s) at {settings.sites_per_round or 'all'} sites in each round, "
            "weighted by their size."
        )
    if settings and settings.clip:
        yield (
            f"Each step took a Poisson sample of patients at a rate of {settings.sample_rate:.3g}, clipped each "
            f"patient's gradient to a norm of {settings.clip:.3g}, and added Gaussian noise"
            + ("." if settings.algorithm == "fedsgd" else ", in full at every site.")
        )
    if params.is_custom_model and not exact:
        yield "The clipping ran beside the model's own code, so the bound on a patient's influence is declared."
    if settings and settings.patience:
        yield "The round with the lowest loss on a validation set of 10% was kept."
    unit = "ratings" if params.model == "factorisation" else "patients"
    yield f"Only complete rows were used, and {params.test_share:.0%} of the {unit} were held out by a stable hash."
    if not exact:
        yield "Standardisation, monitoring and the test were paid for from the same privacy budget."
