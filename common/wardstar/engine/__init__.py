"""The round protocol that the hub, the nodes and the simulator share."""
