"""The running node: it polls the hub and answers rounds."""
