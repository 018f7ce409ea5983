"""Print the requirements of Wardstar and of the comma-separated extras in the first argument.

The Dockerfile installs them before it copies the source, so that their layer stays cached.
"""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
print(*project["dependencies"], sep="\n")
for extra in filter(None, sys.argv[1].split(",")):
    if extra not in extras:
        sys.exit(f"unknown extra {extra}; choose from {', '.join(extras)}")
    print(*extras[extra], sep="\n")
