"""Run a hub, and decide who may use it."""

VERBS = ("serve", "invite", "token", "revoke", "audit", "backup", "restore")
