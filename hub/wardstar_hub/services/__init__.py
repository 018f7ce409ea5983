"""The hub's operations, which the REST API and the console share."""
