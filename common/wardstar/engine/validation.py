"""Validation of an analysis against its method and its study. The hub and each node do this independently."""

import hashlib
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain
from typing import Any, Self, get_args

from wardstar.data.cohorts import predicted_columns
from wardstar.data.cohorts.cohort import Cohort
from wardstar.document import validate_document
from wardstar.engine.method import Declaration, Method, UserCode
from wardstar.engine.registry import get_method, is_script_method
from wardstar.engine.script import SandboxFactory, Script
from wardstar.errors import InvalidInputError
from wardstar.privacy.accounting import Cost, PrivacyFilter, PureDpCost, ZcdpCost
from wardstar.spec.analysis import PRIVACY_HINT, Analysis, Budget, Study, get_requested_noise_by
from wardstar.spec.cohorts.definitions import Definitions
lazy from wardstar.data.cohorts.builder import CohortRequest
lazy from wardstar.data.readers.values import normalize_label
lazy from wardstar.engine.federation import Federation
lazy from wardstar.sandbox.handle import Runner

_DECLARED_FIELDS: dict[Declaration, tuple[str, ...]] = {
    "range": ("range",),
    "levels": ("levels",),
    "range or levels": ("range", "levels"),
    "levels or range": ("levels", "range"),
}
"""The fields of `Variable` that satisfy each declaration."""
_DECLARATION_EXAMPLES = {"range": "{range: [low, high]}", "levels": "{levels: [a, b]}"}


@dataclass(frozen=True)
class ValidatedAnalysis:
    """An analysis together with its method, its parsed parameters and its privacy filter."""

    analysis: Analysis
    method: Method[Any]
    params: Any
    privacy_filter: PrivacyFilter | None
    """The filter for the analysis's (ε, δ), or None if the analysis is exact."""
    script: Script | None = None
    """The researcher's script, if the method runs one."""

    @classmethod
    def validate_analysis(cls, analysis: Analysis) -> Self:
        """Validate `analysis` against its method. Raise InvalidInputError, naming the field, if it is invalid."""
        method = get_method(analysis.method)
        params = validate_document(method.params, analysis.params, within="params")
        privacy = analysis.privacy
        if privacy is None:
            raise InvalidInputError.for_field("privacy", f"is missing. {PRIVACY_HINT}")
        if script := method.script.from_params(params) if method.script else None:
            script.validate_analysis(analysis)
        elif isinstance(privacy, Budget) and privacy.delta is None:
            raise InvalidInputError.for_field("privacy.delta", "is missing; add `delta: 1.0e-6`")
        for column, declaration in method.columns(params, analysis).items():
            _validate_declaration(column, declaration, analysis)
        for column, variable in analysis.variables.items():
            if variable.levels:
                _validate_levels(column, variable.levels, analysis)
        predicted_columns.validate_predictions(analysis)
        privacy_filter = (
            PrivacyFilter.from_budget(privacy.epsilon, privacy.delta) if isinstance(privacy, Budget) else None
        )
        return cls(analysis, method, params, privacy_filter, script)

    @property
    def code(self) -> UserCode | None:
        """The user code that the method runs in a sandbox at each site, if any."""
        return self.method.code(self.params)

    @cached_property
    def method_columns(self) -> list[str]:
        """The columns that the method receives."""
        return list(self.method.columns(self.params, self.analysis))

    @property
    def input_columns(self) -> list[str]:
        """`method_columns`, with each predicted column replaced by the inputs of its model."""
        models = self.analysis.predict
        inputs_by_column = (
            predicted_columns.list_model_inputs(models[name]) if name in models else [name]
            for name in self.method_columns
        )
        return list(dict.fromkeys(chain.from_iterable(inputs_by_column)))

    @property
    def cohort_request(self) -> CohortRequest:
        """What the data layer needs to build this analysis's cohort."""
        return CohortRequest(
            self.analysis, self.input_columns, self.method_columns, self.method.needs_keys, self.method.encode_cohort
        )

    @property
    def columns_read(self) -> list[str]:
        """The columns of the patient table that are read, directly or through a definition."""
        return self.analysis.list_columns_read([*self.input_columns, *self.analysis.where])

    @property
    def max_cost(self) -> tuple[Cost, int] | None:
        """The upper bound on the privacy cost as (cost, repetition count), or None if the analysis is exact."""
        if self.privacy_filter is None:
            return None
        if self.script and self.script.round_epsilon:
            return PureDpCost(self.script.round_epsilon), self.script.max_rounds
        return ZcdpCost(self.privacy_filter.rho), 1

    @property
    def round_epsilon(self) -> float | None:
        """The fixed pure ε of each round, or None if the rounds share the budget or are exact."""
        return self.script.round_epsilon if self.script else None

    @property
    def runs_code(self) -> bool:
        """Whether the sites run the researcher's code, whose sensitivity is declared and cannot be enforced."""
        return bool(self.script or self.code)

    def run_method(self, federation: Federation) -> Any:
        """Run the method on `federation` and return its result."""
        return self.method.run(federation, self.params)

    def attach_sandbox_worker(self, cohort: Cohort, start_sandbox: SandboxFactory) -> Cohort:
        """Return `cohort` with a lazily started sandbox worker for the user code, or unchanged if there is none.

        The worker starts when a step first needs it, because approval at other sites can take days.
        """
        if not (code := self.code):
            return cohort
        cohort_with_params = replace(cohort, params=self.params)
        return replace(
            cohort, sandbox_worker=cache(lambda: code.initialize_worker(start_sandbox(code.module), cohort_with_params))
        )


def load_script(analysis: Analysis, runner: Runner) -> Script:
    """Return the script of a submitted `analysis`, whose method must run one, after loading it in a sandbox."""
    method = get_method(analysis.method)
    assert method.script is not None
    return method.script.load(validate_document(method.params, analysis.params, within="params"), runner)


def validate_within_study(study: Study, job: ValidatedAnalysis) -> None:
    """Raise InvalidInputError if the dataset, sites, privacy mode, columns or tables of `job` lie outside `study`."""
    analysis = job.analysis
    if analysis.dataset != study.dataset:
        raise InvalidInputError.for_field("dataset", f"the study is on `{study.dataset}`; remove this field")
    if extra_sites := sorted(set(analysis.sites or ()) - set(study.sites or ())):
        raise InvalidInputError.for_field("sites", f"{extra_sites[0]} is not in the study; remove it")
    if (analysis.privacy == "exact") != (study.privacy == "exact"):
        raise InvalidInputError.for_field(
            "privacy", "a study is all exact or all private; match it, or leave the study"
        )
    if get_requested_noise_by(study) == "sites" != get_requested_noise_by(analysis):
        raise InvalidInputError.for_field("privacy.noise_by", "the study has the sites add the noise; write `sites`")
    for kind, names, allowed in (
        ("columns", job.columns_read, study.all_columns),
        ("tables", analysis.tables_read, study.all_tables),
    ):
        for name in names:
            if name not in allowed:
                raise InvalidInputError.for_field(
                    "study", f"`{name}` is not among its {kind}: {', '.join(allowed) or 'none'}"
                )


def inherit_study_definitions(analysis: Analysis, study: Study) -> Analysis:
    """Return `analysis` with the definitions of `study`, unless it is a script or has definitions itself."""
    if is_script_method(analysis.method) or analysis.events or analysis.has_definitions:
        return analysis
    return validate_document(Analysis, analysis.model_dump() | study.model_dump(include=set(Definitions.model_fields)))


def compute_analysis_digest(analysis_id: str, text: str) -> bytes:
    """Return the SHA-256 of an analysis's id and exact JSON `text`, to which every signature and mask is bound."""
    return hashlib.sha256(f"{analysis_id}\0{text}".encode()).digest()


def _validate_declaration(column: str, declaration: Declaration, analysis: Analysis) -> None:
    """Raise InvalidInputError unless `declaration` is valid and `analysis` declares `column` accordingly."""
    if declaration not in get_args(Declaration):
        problem = f"`{analysis.method}` requires {declaration!r} of `{column}`, which is not a declaration"
        hint = "its `columns` function must return 'range', 'levels' or 'range or levels'"
        raise InvalidInputError.for_field("method", f"{problem}; {hint}")
    fields = _DECLARED_FIELDS[declaration]
    if not any(getattr(analysis.variables.get(column), field, None) for field in fields):
        examples = " or ".join(f"`{column}: {_DECLARATION_EXAMPLES[field]}`" for field in fields)
        hint = f"write {examples} under `variables`, from public knowledge"
        raise InvalidInputError.for_field(f"variables.{column}", f"needs its {declaration}; {hint}")


def _validate_levels(column: str, levels: tuple[str, ...], analysis: Analysis) -> None:
    labels = set(map(normalize_label, levels))
    if None in labels or len(labels) < len(levels):
        problem = "two levels mean the same, or one reads as missing (such as NA); remove or recode it"
        raise InvalidInputError.for_field(f"variables.{column}.levels", problem)
    for field_path, where in analysis.filters.items():
        for level in where[column].values if column in where else ():
            if normalize_label(level) not in labels:
                raise InvalidInputError.for_field(
                    f"{field_path}.{column}", f"`{level}` is not a level; use one of {', '.join(levels)}"
                )
