"""Federated training. Use `predict` to apply a released model, and `is_held_out` to reproduce its test split."""

from wardstar_methods.learning.inference.held_out import is_held_out
from wardstar_methods.learning.inference.prediction import predict

__all__ = ["is_held_out", "predict"]
