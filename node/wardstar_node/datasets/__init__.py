"""Snapshots, dictionaries and opt-outs of the node's datasets."""
