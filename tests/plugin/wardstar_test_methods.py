"""A third-party method, discovered through its entry point, that makes any engine call for any number of rounds."""

import time

import numpy as np

from wardstar.document import Section
from wardstar.method import LocalStep, Method, Step
from wardstar.privacy.layouts import Cells, Rows, Total
from wardstar.spec.analysis import Column


class TotalsParams(Section):
    column: Column
    rounds: int = 1
    width: int = 1
    pause: float = 0
    call: str = "sum"
    sample_rate: float = 1
    checkpoints: bool = False
    offsets: str | None = None


def shifted(cohort, argument):
    """Return each patient's value plus the round's shift, in the first of `width` columns."""
    rows = np.zeros((cohort.size, argument["width"]))
    rows[:, 0] = cohort.per_patient(np.nan_to_num(cohort.columns[argument["column"]])) + argument["shift"]
    return rows


def quarter(cohort, column):
    low, high = cohort.variables[column].range
    return [np.nan_to_num(cohort.per_patient(cohort.columns[column] - low) * 4 // (high - low), nan=-1).astype(int)]


def own_total(context, argument):
    return context.sum(total, argument, share=1)


def running_total(context, argument):
    context.memory["total"] = context.memory.get("total", 0) + context.sum(total, argument, share=1)
    return context.memory["total"]


def failing_total(context, argument):
    raise ValueError(context.sum(total, argument, share=1))


def compute_clip(variables, argument):
    return max(map(abs, variables[argument["column"]].range)) + argument["shift"]


total = Step(shifted, lambda variables, argument: Rows(argument["width"], clip=compute_clip(variables, argument)))
quarters = Step(quarter, lambda variables, column: Cells((4,)))
local_total = LocalStep(own_total, lambda variables, argument: Total(argument["width"], bound=1e9))
local_running_total = LocalStep(running_total, local_total.layout)
local_failing_total = LocalStep(failing_total)


def compute_totals(federation, params):
    results, variances = federation.resume() or ([], [])
    share = 1 / params.rounds
    for round_index in range(len(results), params.rounds):
        if params.checkpoints and round_index % 2:
            federation.checkpoint([results, variances])
        federation.progress(f"total {round_index + 1} of {params.rounds}")
        time.sleep(params.pause)
        argument = {"column": params.column, "shift": round_index, "width": params.width}
        if params.call == "select":
            results.append(federation.select(quarters, params.column, score=np.copy, sensitivity=1, share=share))
        elif params.call == "local":
            results.append(
                {site: output[0] for site, output in federation.local(local_total, argument, share=share).items()}
            )
        elif params.call == "local_sum":
            results.append(federation.local(local_total, argument, share=share, summed=True).values[0])
        elif params.call == "running":
            results.append(federation.local(local_running_total, argument, share=share, summed=True).values[0])
        elif params.call == "failing":
            federation.local(local_failing_total, argument, share=share)
        else:
            release = federation.sum(total, argument, share=share, sample_rate=params.sample_rate)
            results.append(release.values[0])
            variances.append(release.variance)
    if params.offsets:
        results = [result + float(federation.file(params.offsets)) for result in results]
    return {"totals": results, "variances": variances}


method = Method(
    summary="A column's total, round after round.",
    leaves="a masked share of a total",
    params=TotalsParams,
    run=compute_totals,
    steps=(total, quarters, local_total, local_running_total, local_failing_total),
    files=("offsets",),
    samples=True,
    columns=lambda params, analysis: {params.column: "range"},
)
