"""The schema of `node.yaml`, and the node's credentials."""
