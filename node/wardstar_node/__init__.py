"""The node, which runs at a hospital: its data sources, approval policy, budget ledger and steward console."""
