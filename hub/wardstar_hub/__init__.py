"""The hub: the REST API, the console, the scheduling of analyses and their storage."""
