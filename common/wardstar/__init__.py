"""Federated analysis across hospitals, with differential privacy."""

lazy from wardstar.client.hub_client import Client
lazy from wardstar.errors import WardstarError
lazy from wardstar.outcome import Outcome
lazy from wardstar.planning import plan
lazy from wardstar.simulation.runner import simulate
lazy from wardstar.splitting import split
lazy from wardstar.studies.runner import run_study, simulate_study

__all__ = ["Client", "Outcome", "WardstarError", "plan", "run_study", "simulate", "simulate_study", "split"]
