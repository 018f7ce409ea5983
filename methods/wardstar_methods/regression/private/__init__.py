"""Differentially private regression."""
