"""Sandboxes for user code: child processes with no network, no credentials and restricted file access."""
