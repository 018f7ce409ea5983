"""The node's SQLite database and blob files. No other package of the node runs SQL."""
