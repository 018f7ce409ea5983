"""Private-PGM: a graphical model over discrete attributes, fitted to noisy marginals.

It is independent of the federation.
"""
