"""Differentially private synthetic tables, sampled from a graphical model that is fitted to noisy marginals."""
