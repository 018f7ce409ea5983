"""Console pages that launch an analysis from a form or a file, after a preview of its cost."""

import json
import secrets

from starlette.responses import Response

from wardstar.api.connection import hash_token
from wardstar.api.schemas import describe_installed_methods
from wardstar.document import MAX_BYTES, parse_json, parse_yaml, validate_document
from wardstar.engine.registry import get_method, is_script_method
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.errors import InvalidInputError
from wardstar.report import descriptions
from wardstar.report.cost import DEFAULT_LIFETIME, compute_budget_share, format_percent
from wardstar.spec.analysis import Analysis, get_requested_noise_by
from wardstar.spec.loading import is_script_file, parse_script
from wardstar.web.pages import PageRouter
from wardstar_hub.console import forms
from wardstar_hub.console.context import HubRequestContext
from wardstar_hub.console.sites import group_sites_by_dataset, list_published_variables
from wardstar_hub.errors import ContentTooLargeError, NotFoundError
from wardstar_hub.roles import REQUESTER_ROLES

_BLANK_ROW_COUNT = 2
_VARIABLE_FIELDS = ("name", "low", "high", "levels", "more")
_CONDITION_FIELDS = ("column", "test", "value")
_SETTING_INPUTS = [
    form_input
    for form_input in forms.generate_inputs(Analysis.model_json_schema())
    if form_input.name in ("rows_per_patient", "deadline", "dropouts")
]

pages = PageRouter()


@pages.get("/launch", REQUESTER_ROLES)
def show_launch_options(context: HubRequestContext) -> Response:
    """Render the list of methods and the file upload form."""
    methods = [method for method in describe_installed_methods() if not is_script_method(method.name)]
    return context.render_template(
        "launch.html", methods=methods, datasets=list(group_sites_by_dataset(context.service.sites.list_sites()))
    )


@pages.get("/launch/with/{method}", REQUESTER_ROLES)
def show_form(context: HubRequestContext, method: str) -> Response:
    """Render the form for `method`, filled from the submitted values or else from the published variables."""
    hub = context.service
    if not (sites_by_dataset := group_sites_by_dataset(hub.sites.list_sites())):
        raise NotFoundError("no site has a dataset to offer yet; try again once one has")
    if (dataset := context.get_text("dataset")) not in sites_by_dataset:
        dataset = next(iter(sites_by_dataset))
    listings = list_published_variables(dataset, sites_by_dataset[dataset])
    variables = _read_rows(context, _VARIABLE_FIELDS) if context.form else list(map(forms.build_variable_row, listings))
    field_errors = context.error.fields if isinstance(context.error, InvalidInputError) else ()
    return context.render_template(
        "form.html",
        method=method,
        summary=get_method(method).summary,
        datasets=list(sites_by_dataset),
        dataset=dataset,
        sites=sites_by_dataset[dataset],
        listings=listings,
        params=_build_param_inputs(method),
        settings=_SETTING_INPUTS,
        variables=variables + [("",) * len(_VARIABLE_FIELDS)] * _BLANK_ROW_COUNT,
        conditions=_read_rows(context, _CONDITION_FIELDS) + [("",) * len(_CONDITION_FIELDS)] * _BLANK_ROW_COUNT,
        studies={
            study.id: study.terms.purpose
            for study in hub.studies.list_studies(context.user)
            if (study.status, study.requester, study.terms.dataset) == ("open", context.user.name, dataset)
        },
        invalid_fields=[name for name, _ in field_errors],
    )


@pages.post("/launch/with/{method}", REQUESTER_ROLES, error_view=show_form)
def submit_form(context: HubRequestContext, method: str) -> Response:
    """Parse the form into an analysis and render its cost, or render the form again if the user chose to edit it."""
    if context.get_text("edit"):
        return show_form(context, method)
    if not context.get_text_list("sites"):
        raise InvalidInputError.for_field("sites", "choose the sites to ask")
    budget = {name: context.get_text(f"privacy.{name}").strip() or None for name in ("epsilon", "delta", "noise_by")}
    fields = {
        "method": method,
        "sites": context.get_text_list("sites"),
        "variables": forms.parse_variable_rows(_read_rows(context, _VARIABLE_FIELDS)),
        "where": forms.parse_condition_rows(_read_rows(context, _CONDITION_FIELDS)),
        "privacy": "exact" if budget["noise_by"] == "nobody" else budget,
        **{name: context.get_text(name).strip() or None for name in ("dataset", "study", "purpose")},
        **forms.parse_inputs(_build_param_inputs(method) + _SETTING_INPUTS, context.get_text),
    }
    analysis = validate_document(Analysis, fields)
    # The form lists every published variable. Drop the unused ones, so that stewards review only what is read.
    used_columns = {*ValidatedAnalysis.validate_analysis(analysis).input_columns, *analysis.where}
    variables = {name: variable for name, variable in analysis.variables.items() if name in used_columns}
    return _show_cost(context, analysis.model_copy(update={"variables": variables}))


@pages.post("/launch/file", REQUESTER_ROLES, error_view=show_launch_options)
def submit_file(context: HubRequestContext) -> Response:
    """Parse an uploaded analysis file or script and render its cost."""
    name, content = context.get_upload("file")
    if len(content) > MAX_BYTES:
        raise ContentTooLargeError(f"an analysis may be at most {MAX_BYTES >> 20} MiB; is it the right file?")
    if is_script_file(name):
        document = parse_script(content)
    else:
        document = (parse_json if name.lower().endswith(".json") else parse_yaml)(content)
    analysis = validate_document(Analysis, document)
    overrides = {"dataset": context.get_text("dataset")} if context.get_text("dataset") else {}
    return _show_cost(context, validate_document(Analysis, analysis.model_dump() | overrides))


@pages.post("/launch", REQUESTER_ROLES, error_view=show_launch_options)
def launch_analysis(context: HubRequestContext) -> Response:
    """Submit the confirmed analysis and redirect to its page."""
    if len(content := context.get_text("analysis").encode()) > MAX_BYTES:
        raise ContentTooLargeError(f"an analysis may be at most {MAX_BYTES >> 20} MiB; shorten it")
    # The idempotency key keeps a double click from spending the budget twice.
    status = context.service.analyses.submit_analysis(
        context.user, validate_document(Analysis, parse_json(content)), hash_token(context.get_text("once"))
    )
    return context.redirect_to(f"/analyses/{status.id}")


def _show_cost(context: HubRequestContext, requested: Analysis) -> Response:
    validated = ValidatedAnalysis.validate_analysis(context.service.analyses.resolve_analysis(context.user, requested))
    analysis = validated.analysis
    sites = [site for site in context.service.sites.list_sites() if site.name in (analysis.sites or ())]
    cost, max_charge_count = validated.max_cost or (None, 0)
    resolved = requested.model_copy(update={"dataset": analysis.dataset, "sites": analysis.sites})
    noise_requirements = get_requested_noise_by(analysis), *(site.noise_by for site in sites)
    return context.render_template(
        "cost.html",
        validated=validated,
        sites=sites,
        share=compute_budget_share(DEFAULT_LIFETIME, cost) if cost else None,
        max_charge_count=max_charge_count,
        format_percent=format_percent,
        lifetime=descriptions.format_budget(DEFAULT_LIFETIME.epsilon, DEFAULT_LIFETIME.delta or 0),
        noise_by="sites" if "sites" in noise_requirements else "hub",
        text=forms.format_analysis_yaml(analysis),
        code=forms.get_user_code(analysis),
        idempotency_key=secrets.token_hex(16),
        submission=json.dumps(resolved.model_dump(mode="json")),
    )


def _build_param_inputs(method: str) -> list[forms.FormInput]:
    definition = get_method(method)
    inputs = forms.generate_inputs(definition.params.model_json_schema(), ("params",))
    return [form_input for form_input in inputs if form_input.path[1] not in definition.files]


def _read_rows(context: HubRequestContext, field_names: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return the form's non-empty rows of `field_names`. The `test` field is a select that always has a value."""
    rows = zip(*(map(str.strip, context.get_text_list(field_name)) for field_name in field_names), strict=False)
    return [
        row
        for row in rows
        if any(text for field_name, text in zip(field_names, row, strict=True) if field_name != "test")
    ]
