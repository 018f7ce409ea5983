"""Model formulas. A formula is parsed as data, never executed, and takes no parameters from the rows."""

from wardstar.formula.design import Design, MissingStrategy
from wardstar.formula.prediction import Family, predict
from wardstar.formula.syntax import Formula

__all__ = ["Design", "Family", "Formula", "MissingStrategy", "predict"]
