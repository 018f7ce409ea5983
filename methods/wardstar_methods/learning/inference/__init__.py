"""Client-side use of released models."""
