"""The `cox` method: Cox's proportional hazards model."""

from wardstar_methods.regression.model import CoxParams
from wardstar_methods.regression.runner import build_method

method = build_method("Cox's proportional hazards model.", CoxParams)
