"""The interface of a data source, and its implementation over files."""
