"""The steward's web console, which listens only on the node's loopback interface."""
