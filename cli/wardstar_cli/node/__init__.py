"""Run a hospital's node, and decide what may run on it."""

VERBS = (
    "join",
    "serve",
    "doctor",
    "health",
    "steward",
    "describe",
    "refresh",
    "pending",
    "show",
    "approve",
    "reject",
    "budget",
    "audit",
    "peers",
    "confirm",
    "renew",
    "backup",
    "restore",
)
