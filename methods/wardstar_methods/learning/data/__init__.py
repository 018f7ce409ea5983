"""Training examples and their deterministic train, validation and test split."""
