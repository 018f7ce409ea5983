"""The model of a study file: an ordered list of analyses, in which later ones may use an earlier one's model."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from wardstar.document import Section, load_document, parse_yaml, read_bounded_file, validate_document
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.errors import InvalidInputError
from wardstar.outcome import Outcome
from wardstar.privacy.accounting import PrivacyFilter, convert_rho_to_epsilon
from wardstar.spec.analysis import Analysis, Budget, Name, Params, Privacy, Study
from wardstar.spec.cohorts.definitions import Definitions
from wardstar.spec.loading import is_script_file
from wardstar.spec.predicted import Predicted, Quantity
from wardstar.spec.variables import Column, Variable, Variables, Where, coerce_to_list

MAX_ANALYSES = 100

_SHARED_FIELDS = {*Definitions.model_fields, "dataset", "sites", "patient", "rows_per_patient", "deadline", "dropouts"}


class StudyAnalysis(Section):
    """One analysis of a study."""

    method: Name = Field(description="`wardstar methods` lists them.")
    params: Params = Field({}, description="The method's parameters.")
    where: Where = Field({}, description="Conditions in addition to the study's.")
    share: float = Field(1, ge=1e-3, le=1e3, description="Its part of the budget, relative to the others'.")


class ModelReference(Section):
    """A column computed from the model of an earlier analysis."""

    model: Name = Field(description="Name the `glm` under `analyses` that this comes from.")
    gives: Quantity = Field(description="Write prediction, ate_weight, att_weight or overlap_weight.")


class StudyFile(Study):
    """A study with the analyses to run in it, and the settings that they share."""

    columns: Annotated[tuple[Column, ...], Field(max_length=10_000), BeforeValidator(coerce_to_list)] = Field(
        (), description="All that its analyses may use. Needed only without `analyses`."
    )
    patient: Column | None = Field(None, description="For `simulate` only. Default: a row is a patient.")
    where: Where = Field({}, description="For every analysis.")
    variables: Variables = Field({}, description="For every analysis.")
    rows_per_patient: int | None = Field(None, description="For every analysis.")
    deadline: float | None = Field(None, description="For every analysis.")
    dropouts: int | None = Field(None, description="For every analysis.")
    predict: dict[Column, ModelReference] = Field({}, description="Columns that an earlier analysis's model defines.")
    analyses: dict[Name, StudyAnalysis] = Field(
        min_length=1, max_length=MAX_ANALYSES, description="Name each analysis."
    )

    @model_validator(mode="after")
    def _reject_reserved_names(self) -> Self:
        if reserved := self.analyses.keys() & {"outcome.json", "report.html"}:
            raise InvalidInputError.for_field(
                f"analyses.{min(reserved)}", "is the name of one of the study's own files; rename it"
            )
        return self

    @model_validator(mode="after")
    def _validate_model_references(self) -> Self:
        for column, reference in self.predict.items():
            entry = self.analyses.get(reference.model)
            if entry is None or entry.method != "glm":
                raise InvalidInputError.for_field(f"predict.{column}.model", "name an analysis whose method is `glm`")
            for name in ("site_effects", "offset", "exposure"):
                if str(entry.params.get(name, False)).lower() != "false":
                    problem = (
                        f"`{reference.model}` has `{name}`, so its coefficients alone predict nothing; remove that"
                    )
                    raise InvalidInputError.for_field(f"predict.{column}.model", problem)
            if reference.gives == "overlap_weight":
                self.variables.setdefault(column, Variable(range=(0, 1)))
        return self

    def build_specification(self) -> Study:
        """Return the Study that stewards approve.

        Validate every analysis first, so that an error in the last one raises InvalidInputError before any budget is
        spent.
        """
        columns = [column for name in self.analyses for column in self.build_analysis(name).columns_read]
        fields = self.model_dump(include=set(Study.model_fields))
        planned = ", ".join(f"{name} ({entry.method})" for name, entry in self.analyses.items())
        fields |= {"purpose": f"{self.purpose}. Planned: {planned}"[:2000]}
        return validate_document(Study, fields | {"columns": list(dict.fromkeys([*self.columns, *columns]))})

    def build_analysis(self, name: str, earlier_outcomes: Mapping[str, Outcome] | None = None) -> ValidatedAnalysis:
        """Return the validated analysis `name`, with the study's shared fields and its share of the budget.

        Predicted columns take their coefficients from `earlier_outcomes`, and have none if that is None.
        """
        entry = self.analyses[name]
        try:
            if duplicates := entry.where.keys() & self.where.keys():
                raise InvalidInputError.for_field(
                    f"where.{min(duplicates)}", "the study has a condition on it too; keep one"
                )
            fields = self.model_dump(include=_SHARED_FIELDS) | entry.model_dump(include={"method", "params"})
            fields |= {
                "where": self.where | entry.where,
                "variables": self.variables,
                "privacy": self._allocate_budget(entry),
            }
            fields |= {"purpose": f"{name}, in the study: {self.purpose}"[:2000]}
            used_columns = ValidatedAnalysis.validate_analysis(validate_document(Analysis, fields)).method_columns
            models = {
                column: self._build_predicted_column(column, name, earlier_outcomes)
                for column in used_columns
                if column in self.predict
            }
            return ValidatedAnalysis.validate_analysis(validate_document(Analysis, fields | {"predict": models}))
        except InvalidInputError as error:
            raise InvalidInputError(f"analyses.{name}: {error}", error.fields) from None

    def _allocate_budget(self, entry: StudyAnalysis) -> Privacy:
        if not isinstance(budget := self.privacy, Budget):
            return budget
        assert budget.delta is not None
        share = entry.share / sum(other.share for other in self.analyses.values())
        total_rho = PrivacyFilter.from_budget(budget.epsilon, budget.delta).rho
        epsilon = convert_rho_to_epsilon(share * total_rho, budget.delta)
        return budget.model_copy(update={"epsilon": epsilon})

    def _build_predicted_column(
        self, column: str, analysis_name: str, earlier_outcomes: Mapping[str, Outcome] | None
    ) -> Predicted:
        reference, order = self.predict[column], list(self.analyses)
        if order.index(reference.model) >= order.index(analysis_name):
            raise InvalidInputError(f"`{column}` comes from `{reference.model}`; list that analysis before this one")
        estimates = {} if earlier_outcomes is None else earlier_outcomes[reference.model].result["coefficients"]
        coefficients = {term: estimate["estimate"] for term, estimate in estimates.items()}
        fit = {name: self.analyses[reference.model].params.get(name) for name in ("formula", "family", "missing")}
        return validate_document(Predicted, fit | {"gives": reference.gives, "coefficients": coefficients})


StudyLike = StudyFile | Mapping[str, Any] | Path | str


def read_study(source: StudyLike, **overrides: Any) -> StudyFile:
    """Return the validated study file for `source`, which is a path, a mapping or a StudyFile.

    Each override that is not None replaces the field of that name.
    """
    study = load_document(StudyFile, Path(source)) if isinstance(source, str | Path) else source
    fields = study.model_dump() if isinstance(study, StudyFile) else dict(study)
    return validate_document(
        StudyFile, fields | {name: value for name, value in overrides.items() if value is not None}
    )


def is_study_file(path: Path) -> bool:
    """Return whether the document at `path` has an `analyses` field.

    Return False for an unreadable file, so that `read_analysis` reports the error.
    """
    with suppress(InvalidInputError):
        document = None if is_script_file(path.name) else parse_yaml(read_bounded_file(path))
        return isinstance(document, dict) and "analyses" in document
    return False
