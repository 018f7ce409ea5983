"""Kaplan-Meier curves and the log-rank test, computed from a histogram of follow-up times."""
