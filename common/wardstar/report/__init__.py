"""Presentation of outcomes: formatted numbers, CSV files, plots and the HTML report."""

from wardstar.report.page import render

__all__ = ["render"]
