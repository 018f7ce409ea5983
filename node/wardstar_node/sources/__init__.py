"""The node's remote data sources, and the registry that opens a dataset's source."""
