"""The Flower app, which runs in Flower's own virtual environment."""
