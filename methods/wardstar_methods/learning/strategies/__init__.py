"""Federated optimisation algorithms, which treat a model as one flat weight vector."""
