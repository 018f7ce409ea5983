"""The `wardstar plan` command."""

from typing import Annotated

from typer import Option

from wardstar.planning import Plan, PrivacyCost, StudyPlan, plan, plan_study
from wardstar.report.cost import DEFAULT_LIFETIME, format_percent
from wardstar.report.descriptions import format_budget
from wardstar.studies.study_file import is_study_file
from wardstar_cli.display import print_json, print_result_table, print_stdout
from wardstar_cli.options import AnalysisFileArgument, JsonOption


def command(
    file: AnalysisFileArgument,
    patients: Annotated[int, Option(help="How many to assume, over all sites.")] = 1000,
    sites: Annotated[int | None, Option(help="How many to assume.", show_default="the file's, or 3")] = None,
    epsilon: Annotated[float | None, Option(help="Overrides the file's.")] = None,
    lifetime_epsilon: Annotated[float, Option(help="Of a steward's budget.")] = DEFAULT_LIFETIME.epsilon,
    lifetime_delta: Annotated[float, Option(help="Of a steward's budget.")] = DEFAULT_LIFETIME.delta or 0,
    as_json: JsonOption = False,
) -> None:
    """Show what an analysis or study would cost, and how wide its intervals would be. This spends nothing."""
    lifetime = {"epsilon": lifetime_epsilon, "delta": lifetime_delta}
    planned = (plan_study if is_study_file(file) else plan)(file, patients, sites, epsilon=epsilon, lifetime=lifetime)
    if as_json:
        print_json(planned)
    elif isinstance(planned, StudyPlan):
        _print_cost(planned.cost)
        for name, analysis_plan in planned.analyses.items():
            print_stdout(f"\n== {name} ==")
            if analysis_plan.cost:
                _print_cost(analysis_plan.cost)
            _print_plan(analysis_plan)
        _print_assumptions(*planned.analyses.values())
    else:
        _print_cost(planned.cost)
        _print_plan(planned)
        _print_assumptions(planned)


def _print_cost(cost: PrivacyCost | None) -> None:
    if cost:
        share = (
            f"{format_percent(cost.share)} of a lifetime budget of "
            f"{format_budget(cost.lifetime.epsilon, cost.lifetime.delta or 0)}"
        )
        print_stdout(f"Cost at each site: at most {format_budget(cost.epsilon, cost.delta)}, which is {share}.")
    else:
        print_stdout("Cost: none. An exact analysis has no guarantee, and needs each steward's permission.")


def _print_plan(planned: Plan) -> None:
    if planned.widths:
        print_stdout("")
        print_result_table(planned.table)
    else:
        print_stdout("There are no intervals to predict. `wardstar simulate` shows the result on files of your own.")
    for warning in planned.warnings:
        print_stdout(f"Warning: {warning}")


def _print_assumptions(*plans: Plan) -> None:
    for assumptions in dict.fromkeys(analysis_plan.assumptions for analysis_plan in plans if analysis_plan.widths):
        print_stdout(f"\n{assumptions}")
