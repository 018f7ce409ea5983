"""The hub's REST schemas, the messages between hub and node, and the HTTPS connection to the hub."""
