"""One module per schema revision. Never edit a released one."""
