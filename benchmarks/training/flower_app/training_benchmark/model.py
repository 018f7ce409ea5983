"""The model that all three systems train."""

from torch import nn


def model():
    """Return a 16-48-24-1 network. Wardstar requires this function name."""
    return nn.Sequential(nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 24), nn.ReLU(), nn.Linear(24, 1))
