"""Generalised linear models and Cox regression, fitted exactly or privately."""
