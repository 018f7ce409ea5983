"""The hub's web console."""
