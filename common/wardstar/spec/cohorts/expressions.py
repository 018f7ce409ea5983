"""Per-row arithmetic expressions. Python's parser reads the text, which is never executed as Python."""

import ast
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

lazy import numpy as np
lazy from numpy.typing import NDArray

MAX_FORMULA_LENGTH = 1000
MAX_DEPTH = 100

_UNARY_FUNCTIONS = {
    **{name: name for name in ("log", "log10", "log2", "exp", "sqrt", "abs", "floor", "ceil")},
    "ln": "log",
}
_VARIADIC_FUNCTIONS = {"min": "minimum", "max": "maximum"}
_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
    ast.USub: "negative",
    ast.UAdd: "positive",
    ast.Not: "logical_not",
    ast.And: "logical_and",
    ast.Or: "logical_or",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
}
_SYNTAX_HINT = (
    "use numbers, columns, + - * / ^, comparisons, and, or, not, `a if condition else b`, and the functions "
    f"{', '.join([*_UNARY_FUNCTIONS, *_VARIADIC_FUNCTIONS])}; put a name with spaces or symbols in `backticks`"
)


@dataclass(frozen=True)
class Operation:
    """An expression node that applies a function to operands."""

    function: str
    """The name of the NumPy function."""
    operands: tuple[Expression, ...]


Expression = Operation | float | str


@lru_cache(maxsize=1024)
def parse_expression(text: str) -> Expression:
    """Parse `text` into an expression tree. Raise ValueError for invalid or unsupported syntax."""
    quoted_names = re.findall(r"`([^`]*)`", text)
    python_source = re.sub(r"`([^`]*)`", lambda name: f" _{quoted_names.index(name[1])} ", text)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(" ".join(python_source.replace("^", "**").split()).lower(), mode="eval")
        if "#" in python_source:
            raise SyntaxError
        return _convert_node(
            tree.body, {f"_{index}": name.strip().casefold() for index, name in enumerate(quoted_names)}, 0
        )
    except SyntaxError, ValueError, KeyError, OverflowError, RecursionError, MemoryError:
        raise ValueError(f"cannot be read; {_SYNTAX_HINT}") from None


def _convert_node(node: ast.expr, quoted_names: dict[str, str], depth: int) -> Expression:
    def build_operation(function: str, *operands: ast.expr) -> Expression:
        if depth > MAX_DEPTH:
            raise RecursionError
        return Operation(function, tuple(_convert_node(operand, quoted_names, depth + 1) for operand in operands))

    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        case ast.Name(id=name):
            return quoted_names.get(name, name.casefold())
        case ast.UnaryOp():
            return build_operation(_OPERATORS[type(node.op)], node.operand)
        case ast.BinOp():
            return build_operation(_OPERATORS[type(node.op)], node.left, node.right)
        case ast.BoolOp():
            return build_operation(_OPERATORS[type(node.op)], *node.values)
        case ast.Compare():
            pairs = zip(node.ops, [node.left, *node.comparators], node.comparators, strict=False)
            is_nested = any(isinstance(descendant, ast.Compare) for descendant in ast.walk(node.comparators[0]))
            if len(node.ops) > 2 or is_nested:
                # A chain's middle operand is duplicated, so nested chains would grow exponentially.
                raise SyntaxError
            return Operation(
                "logical_and", tuple(build_operation(_OPERATORS[type(op)], left, right) for op, left, right in pairs)
            )
        case ast.IfExp():
            return build_operation("where", node.test, node.body, node.orelse)
        case ast.Call(func=ast.Name(id=name), args=[operand], keywords=[]):
            return build_operation(_UNARY_FUNCTIONS[name], operand)
        case ast.Call(func=ast.Name(id=name), args=[_, _, *_], keywords=[]):
            return build_operation(_VARIADIC_FUNCTIONS[name], *node.args)
    raise SyntaxError


def list_expression_columns(expression: Expression) -> list[str]:
    """Return the column names in `expression`, in order and with repeats."""
    if isinstance(expression, Operation):
        return [name for operand in expression.operands for name in list_expression_columns(operand)]
    return [expression] if isinstance(expression, str) else []


def evaluate_expression(expression: Expression, read_column: Callable[[str], Any]) -> NDArray[np.float64]:
    """Evaluate `expression` on the arrays that `read_column` returns.

    A missing operand or a non-finite result gives NaN, except in the branch of a conditional that is not selected.
    """
    if not isinstance(expression, Operation):
        result = np.asarray(read_column(expression) if isinstance(expression, str) else expression, np.float64)
        return np.where(np.isfinite(result), result, np.nan)
    operands = [evaluate_expression(operand, read_column) for operand in expression.operands]
    function = getattr(np, expression.function)
    with np.errstate(all="ignore"):
        if expression.function == "where":
            result, operands = function(*operands), operands[:1]
        else:
            result = function(*operands) if function.nin == 1 else reduce(function, operands)
    is_missing = reduce(np.logical_or, map(np.isnan, operands), ~np.isfinite(result))
    return np.where(is_missing, np.nan, result)
