"""Parser from a formula's text to its terms."""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from pydantic import TypeAdapter, ValidationError
lazy from lark import Lark, UnexpectedInput

from wardstar.errors import InvalidInputError
from wardstar.spec.analysis import Column

MAX_LENGTH = 10_000
MAX_NESTING = 10
MAX_TERMS = 500
MAX_INTERACTION_ORDER = 4
"""The maximum number of factors in one interaction."""

_GRAMMAR = r"""
start: [NAME "~"] sum
sum: [SIGN] product (SIGN product)*
product: interaction ("*" interaction)*
interaction: _atom (":" _atom)*
_atom: factor | NUMBER | "(" sum ")"
factor: NAME | NAME "(" NAME ("," (constant | "[" constant ("," constant)* "]"))* ")"
constant: [SIGN] NUMBER
SIGN: "+" | "-"
NAME: /[^\W\d][\w.]*/ | /`[^`]+`/
NUMBER: /(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?/
%ignore /\s+/
"""


@dataclass(frozen=True)
class Factor:
    """A column, or a transform of a column with constant arguments."""

    column: str
    transform: str | None = None
    constants: tuple[float, ...] = ()

    def __str__(self) -> str:
        arguments = ", ".join([self.column, *map(format_constant, self.constants)])
        return f"{self.transform}({arguments})" if self.transform else self.column


Term = tuple[Factor, ...]
_Terms = dict[frozenset[Factor], Term]
"""Ordered terms, keyed by their set of factors so that `a:b` equals `b:a`."""


@dataclass(frozen=True)
class Formula:
    """A parsed model formula: its response, terms and intercept."""

    response: str | None
    terms: tuple[Term, ...]
    """Sorted by interaction order, main effects first. The intercept is not included."""
    intercept: bool = True

    @staticmethod
    @lru_cache(maxsize=64)
    def parse(text: str) -> Formula:
        """Parse `text`, such as `y ~ age + sex`. Raise InvalidInputError if it is malformed or exceeds a limit."""
        response, right_side = _parse_tree(text).children
        terms, intercept = _expand_sum(right_side, 0)
        return Formula(response and _validate_column_name(response), tuple(sorted(terms.values(), key=len)), intercept)

    @property
    def covariates(self) -> list[str]:
        """The distinct columns on the right-hand side, in order."""
        return list(dict.fromkeys(factor.column for term in self.terms for factor in term))


def build_formula_error(message: str) -> InvalidInputError:
    """Return an InvalidInputError with `message` for the field `params.formula`."""
    return InvalidInputError.for_field("params.formula", message)


def format_constant(constant: float) -> str:
    """Format `constant` without a trailing `.0`."""
    return repr(constant).removesuffix(".0")


@cache
def _get_parser() -> Any:
    return Lark(_GRAMMAR, parser="lalr")


def _parse_tree(text: str) -> Any:
    if len(text) > MAX_LENGTH:
        raise build_formula_error(f"is longer than {MAX_LENGTH:,} characters; use fewer terms")
    try:
        return _get_parser().parse(text)
    except UnexpectedInput as error:
        is_truncated = getattr(getattr(error, "token", None), "type", None) == "$END"
        problem = "ends too soon" if is_truncated else f"cannot be read from `{text[error.pos_in_stream :][:20]}` on"
        raise build_formula_error(
            f"{problem}; join columns with +, : or *, give a transform one column and then plain numbers, "
            "as pow(age, 2), and put an unusual name in backticks"
        ) from None


def _expand_sum(tree: Any, depth: int) -> tuple[_Terms, bool]:
    if depth > MAX_NESTING:
        raise build_formula_error(f"has brackets more than {MAX_NESTING} deep; reduce the nesting")
    terms: _Terms = {}
    intercept = True
    for sign, product in zip(tree.children[::2], tree.children[1::2], strict=True):
        atoms = [atom for interaction in product.children for atom in interaction.children]
        if depth == 0 and atoms in (["0"], ["1"]):
            intercept = (atoms == ["1"]) == (sign != "-")
        elif sign == "-":
            removed = _expand_product(product, depth)
            if unknown_terms := [term for key, term in removed.items() if key not in terms]:
                raise build_formula_error(
                    f"cannot take out `{':'.join(map(str, unknown_terms[0]))}`, which is not in it; check the sign"
                )
            terms = {key: term for key, term in terms.items() if key not in removed}
        else:
            terms = _merge_terms(terms, _expand_product(product, depth))
    return terms, intercept


def _expand_product(tree: Any, depth: int) -> _Terms:
    terms: _Terms = {}
    for interaction in tree.children:
        interaction_terms: _Terms = {frozenset(): ()}
        for atom in interaction.children:
            interaction_terms = _cross_terms(interaction_terms, _expand_atom(atom, depth))
        terms = _merge_terms(terms, _merge_terms(interaction_terms, _cross_terms(terms, interaction_terms)))
    return terms


def _expand_atom(tree: Any, depth: int) -> _Terms:
    if isinstance(tree, str):
        raise build_formula_error(
            f"`{tree[:20]}` is not a term; write + 0 for no intercept, or scale(x, centre, unit) to rescale"
        )
    if tree.data == "sum":
        return _expand_sum(tree, depth + 1)[0]
    name, *arguments = tree.children
    if arguments:
        constants = (
            float(f"{sign or ''}{number}") for sign, number in (argument.children for argument in arguments[1:])
        )
        factor = Factor(_validate_column_name(arguments[0]), str(name), tuple(constants))
    else:
        factor = Factor(_validate_column_name(name))
    return {frozenset([factor]): (factor,)}


def _merge_terms(first: _Terms, second: _Terms) -> _Terms:
    terms = first | {key: term for key, term in second.items() if key not in first}
    _check_term_count(len(terms))
    return terms


def _cross_terms(first: _Terms, second: _Terms) -> _Terms:
    _check_term_count(len(first) * len(second))
    terms = [tuple(dict.fromkeys(left + right)) for left in first.values() for right in second.values()]
    if any(len(term) > MAX_INTERACTION_ORDER for term in terms):
        raise build_formula_error(
            f"has an interaction of more than {MAX_INTERACTION_ORDER} columns; use + between some of them"
        )
    return {frozenset(term): term for term in terms}


def _check_term_count(term_count: int) -> None:
    if term_count > MAX_TERMS:
        raise build_formula_error(f"has more than {MAX_TERMS} terms; use fewer")


_COLUMN_ADAPTER = TypeAdapter[str](Column)


def _validate_column_name(raw_name: str) -> str:
    try:
        return _COLUMN_ADAPTER.validate_python(raw_name.strip("`"))
    except ValidationError:
        raise build_formula_error(f"{raw_name[:40]!r} cannot be a column's name; check its spelling") from None
