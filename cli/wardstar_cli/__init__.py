"""Federated analysis across hospitals, with differential privacy. Start with `wardstar demo`."""

VERBS = (
    "demo",
    "simulate",
    "plan",
    "view",
    "login",
    "sites",
    "dummy",
    "split",
    "sample",
    "methods",
    "run",
    "status",
    "result",
    "cancel",
    "study",
    "audit",
    "hub",
    "node",
)
