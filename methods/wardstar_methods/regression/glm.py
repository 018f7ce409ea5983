"""The `glm` method: linear, logistic and Poisson regression."""

from wardstar_methods.regression.model import GlmParams
from wardstar_methods.regression.runner import build_method

method = build_method("Linear, logistic and Poisson regression.", GlmParams)
