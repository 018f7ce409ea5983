"""The built-in methods, with one package per family. The engine finds them through entry points."""
