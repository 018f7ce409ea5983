"""The researcher's Python client for the hub."""
