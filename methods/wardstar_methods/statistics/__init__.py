"""Descriptive statistics and two-group comparisons."""
