"""A method of one's own. Install it beside Wardstar, and write `method: positives`."""

from wardstar.document import Section
from wardstar.exhibits import Table
from wardstar.method import Method, Step
from wardstar.privacy.layouts import Rows
from wardstar.spec import Column


class Params(Section):
    column: Column


def per_patient(cohort, argument):
    return cohort.per_patient(cohort.columns[cohort.params.column] > 0)[:, None]


positives = Step(per_patient, lambda variables, argument: Rows(width=1, clip=3))


def count_positives(federation, params):
    release = federation.sum(positives, share=1.0)
    total, error = release.values[0], release.variance**0.5
    federation.show(Table(name="positives", title="Positive results", columns=["total", "±"], rows=[[total, error]]))
    return {"total": total, "std_error": error}


method = Method(
    summary="Positive results, counting at most three for a patient.",
    leaves="a masked share of one count",
    params=Params,
    run=count_positives,
    steps=(positives,),
    columns=lambda params, analysis: {params.column: "range"},
    max_rounds=1,
)
