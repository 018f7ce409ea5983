"""Group analyses under one purpose and budget, which stewards approve once."""

VERBS = ("open", "list", "close")
