"""Model implementations and the configuration that the hub sends to the sites."""
