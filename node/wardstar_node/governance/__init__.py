"""The steward's policy: approval, admission and disclosure control of requests."""
