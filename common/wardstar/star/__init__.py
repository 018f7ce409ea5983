"""FLAME's Star and proxy patterns: the classes that a script uses, and the method that runs it."""
