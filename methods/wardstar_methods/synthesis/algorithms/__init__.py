"""Algorithms that select which marginals to measure."""
