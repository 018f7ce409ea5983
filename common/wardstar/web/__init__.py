"""Routing, security middleware, templates and styles shared by the hub's and the node's consoles."""
