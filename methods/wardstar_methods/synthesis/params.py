"""Parameters of the `synthesize` method, and their validation, which spends no budget."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from wardstar.document import Section, override_error_message
from wardstar.errors import InvalidInputError
from wardstar.spec.analysis import Analysis
from wardstar.spec.variables import Column, Where, coerce_to_list, require_distinct

MAX_COLUMNS = 200
MAX_ROUNDS = 2000
MAX_DRAWS = 20
MAX_DECIMALS = 12
MAX_MODEL_SIZE = 100
MAX_VALUES = 100_000_000
"""The limit on rows times columns in one synthetic table."""

Algorithm = Literal["scout", "aim", "distaim", "flaim", "flaim-naive", "flaim-random", "flaim-oracle", "naive-bayes"]
Format = Literal["csv", "parquet"]
Columns = Annotated[
    tuple[Column, ...], Field(min_length=1), BeforeValidator(coerce_to_list), AfterValidator(require_distinct)
]
Rounds = Annotated[
    Annotated[int, Field(ge=1, le=MAX_ROUNDS)] | Literal["adaptive"],
    override_error_message(f"must be a whole number from 1 to {MAX_ROUNDS}, or `adaptive`"),
]

_FLAIM_VARIANTS = ("flaim", "flaim-naive", "flaim-oracle")
_ALGORITHMS_BY_PARAM = {
    "participation": (*_FLAIM_VARIANTS, "flaim-random", "distaim", "naive-bayes", "scout"),
    "rounds": (*_FLAIM_VARIANTS, "flaim-random", "distaim", "aim"),
    "measuring": (*_FLAIM_VARIANTS, "distaim", "aim"),
    "local_steps": _FLAIM_VARIANTS,
    "weighting": (*_FLAIM_VARIANTS, "flaim-random"),
    "combine": ("flaim",),
    "filter": _FLAIM_VARIANTS,
}


class SynthesisParams(Section):
    """Parameters of the `synthesize` method."""

    algorithm: Algorithm | None = Field(
        None, description="How marginals are chosen. Default: `aim`, or `scout` under `noise_by: sites`."
    )
    rows: int | None = Field(None, ge=1, description="Rows to generate. Default: the noisy number of patients.")
    format: Format = Field("csv", description="The file format of the synthetic table.")
    columns: Columns | None = Field(
        None, description="The columns to generate, up to 200. Default: all of `variables`."
    )
    workload: Annotated[tuple[Annotated[Columns, Field(max_length=5)], ...], Field(max_length=5000)] = Field(
        (),
        description="Sets of columns whose joint counts matter. Default: triples up to 13 columns, else pairs.",
    )
    target: Column | None = Field(None, description="A column to be predicted; its marginals get more of the budget.")
    impossible: Annotated[tuple[Where, ...], Field(max_length=200)] = Field(
        (), description="Combinations that no row may have, each written like `where`."
    )
    decimals: dict[Column, Annotated[int, Field(ge=0, le=MAX_DECIMALS)]] = Field(
        {}, description="Decimal places by column; 0 for integers. Default: learnt privately."
    )
    bins: int | None = Field(
        None, ge=2, le=256, description="Approximate bins per numeric column. Default: 3 to 48, by patients and noise."
    )
    pool_rare: bool | None = Field(
        None, description="Whether levels that the noise hides share a bin. Default: if every site always takes part."
    )
    model_size: float = Field(4, gt=0, le=MAX_MODEL_SIZE, description="The size limit of the model's tables, in MiB.")
    participation: float = Field(1, ge=0.01, le=1, description="The chance that a site takes part in a round.")
    draws: int | None = Field(
        None, ge=1, le=MAX_DRAWS, description="Site samples per sum. Default: 1, or 1/participation in `scout`."
    )
    rounds: Rounds | None = Field(None, description="Select-and-measure rounds. Default: 10 for FLAIM, else adaptive.")
    measuring: float = Field(
        0.9, ge=0.01, le=0.99, description="The fraction of a round's budget for measurement, not selection."
    )
    local_steps: int = Field(1, ge=1, le=16, description="How many marginals a site picks in a round of FLAIM.")
    weighting: Literal["equal", "size"] | None = Field(
        None, description="Whether FLAIM's fit weights larger groups more. Default: `equal` if naive or random."
    )
    combine: bool = Field(True, description="Whether the one-way counts of every FLAIM round join the fit.")
    filter: bool | None = Field(
        None, description="Whether to exclude one-way marginals from site selection. Default: only in `flaim`."
    )

    def get_column_names(self, analysis: Analysis) -> tuple[str, ...]:
        """Return the names of the columns to synthesize: `columns`, or else all declared variables."""
        return self.columns or tuple(analysis.variables)

    def validate_for_analysis(self, analysis: Analysis) -> None:
        """Raise InvalidInputError if these params are inconsistent with each other or with `analysis`."""
        if analysis.privacy == "exact":
            raise InvalidInputError.for_field(
                "privacy",
                "synthetic rows from a model without noise can copy single patients; "
                "write `privacy: {epsilon: 1.0, delta: 1.0e-6}`",
            )
        names = self.get_column_names(analysis)
        if not names:
            raise InvalidInputError.for_field(
                "variables", "is empty; declare the range or levels of each column to synthesize"
            )
        if len(names) > MAX_COLUMNS:
            raise InvalidInputError.for_field(
                "params.columns", f"a table has at most {MAX_COLUMNS} columns; list those you need"
            )
        validate_row_count(self.rows or 1, len(names), "params.rows")
        names_by_field = {
            "workload": [name for column_set in self.workload for name in column_set],
            "target": [self.target] if self.target else [],
            "impossible": [name for rule in self.impossible for name in rule],
            "decimals": list(self.decimals),
        }
        for field, referenced_names in names_by_field.items():
            if unknown_names := [name for name in referenced_names if name not in names]:
                raise InvalidInputError.for_field(
                    f"params.{field}", f"`{unknown_names[0]}` is not among {', '.join(names)}"
                )
        for name in self.decimals:
            if (variable := analysis.variables.get(name)) and (variable.dated or not variable.range):
                raise InvalidInputError.for_field("params.decimals", f"`{name}` does not hold numbers; remove it")
        for rule in self.impossible:
            if not rule:
                raise InvalidInputError.for_field(
                    "params.impossible", "has an empty entry; write one as {sex: male, pregnant: 1}"
                )
        for field, algorithms in _ALGORITHMS_BY_PARAM.items():
            if getattr(self, field) != type(self).model_fields[field].default and self.algorithm not in algorithms:
                raise InvalidInputError.for_field(
                    f"params.{field}", f"needs `algorithm` to be one of {', '.join(algorithms)}"
                )
        if self.algorithm == "flaim-random" and self.rounds == "adaptive":
            raise InvalidInputError.for_field("params.rounds", "random choices cannot adapt; give a number")

    @property
    def max_cells(self) -> int:
        """The `model_size` limit as a number of float64 cells."""
        return int(self.model_size * 2**20 / 8)


def validate_row_count(row_count: int, column_count: int, field: str) -> None:
    """Raise InvalidInputError for `field` unless `row_count` is positive and gives at most MAX_VALUES values."""
    if not 0 < row_count <= MAX_VALUES // column_count:
        raise InvalidInputError.for_field(
            field, f"a table of {column_count} columns has from 1 to {MAX_VALUES // column_count:,} rows"
        )
