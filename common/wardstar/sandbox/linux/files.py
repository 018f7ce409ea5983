"""The filesystem paths that a confined child may access."""

import importlib.util
import site
import sys
import sysconfig
import zoneinfo
from pathlib import Path

from wardstar.errors import SandboxError
from wardstar.sandbox.linux.landlock import LIST, READ, WRITE

# /usr is not granted in full, because it may hold an application's files and keys.
_SYSTEM_PATHS = {
    "/": "bin lib lib64",
    "/usr": "bin lib lib64 libexec local/lib local/lib64",
    "/usr/share": "fontconfig fonts locale matplotlib zoneinfo",
    "/etc": "fonts ld.so.cache localtime mime.types os-release",
    "/dev": "random urandom zero",
    "/proc": "cpuinfo meminfo stat self/maps self/stat self/statm self/status",
    "/sys/devices/system": "cpu node",
    "/sys/fs/cgroup": "cpu.max cpu/cpu.cfs_period_us cpu/cpu.cfs_quota_us",
}


def build_grants(module: str, scratch: Path, storage: Path | None) -> list[tuple[Path, int]]:
    """Return the (path, Landlock rights) pairs for a child that runs `module`.

    Raise SandboxError if the parent of `scratch` or `storage` lies inside a readable directory.
    """
    writable = [scratch, storage] if storage else [scratch]
    installed = _list_installation_paths()
    # An editable install puts a checkout on sys.path. Only its package directories are made readable.
    checkouts = [Path(entry) for entry in sys.path if Path(entry) not in installed]
    packages = [marker.parent for checkout in checkouts for marker in checkout.glob("*/__init__.py")]
    system_paths = [Path(directory, name) for directory, names in _SYSTEM_PATHS.items() for name in names.split()]
    readable = [*system_paths, *installed, *packages, *_list_package_paths(module)]
    for tree in readable:
        for directory in writable:
            if directory.parent.is_relative_to(tree.resolve()):
                raise SandboxError(
                    f"{directory.parent} lies inside {tree}, which sandboxed code may read; move it elsewhere"
                )
    return [
        *((path, LIST) for path in checkouts),
        *((path, READ) for path in readable),
        *((path, WRITE) for path in (*writable, Path("/dev/null"))),
    ]


def _list_installation_paths() -> list[Path]:
    """Return the interpreter's and libraries' paths.

    `sys.prefix` itself is excluded, because it can be a home directory or a project's root.
    """
    paths: list[str | Path] = [sys.executable, Path(sys.prefix, "pyvenv.cfg"), *site.getsitepackages()]
    paths += [sysconfig.get_path(name) for name in ("stdlib", "platstdlib")]
    paths += [Path(prefix, name) for prefix in (sys.prefix, sys.base_prefix) for name in ("lib", "lib64")]
    paths += zoneinfo.TZPATH  # An interpreter may have its own time zone database.
    # Add the user's site-packages, and those of any environment that this one is layered on.
    paths += [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
    return [Path(path) for path in paths]


def _list_package_paths(module: str) -> list[Path]:
    """Return package directories from import specs: some editable installs use a finder, not `sys.path`."""
    specs = (importlib.util.find_spec(name) for name in ("wardstar", "flame", module.partition(".")[0]))
    return [Path(location) for spec in specs if spec for location in spec.submodule_search_locations or []]
