"""The entry point for `python -m wardstar_cli`."""

from wardstar_cli.main import main

main()
