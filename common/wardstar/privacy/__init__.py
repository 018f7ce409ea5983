"""Differential privacy and secure aggregation: accounting, noise, sensitivity bounds, encodings and masks."""
