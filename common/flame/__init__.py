"""The import paths of FLAME's patterns, so that its scripts run unchanged."""
