"""Simulation of an analysis on local files, with the production engine."""
