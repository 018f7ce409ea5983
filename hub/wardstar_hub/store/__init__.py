"""The hub's persistence layer: its database, its object store and the repositories over them."""
