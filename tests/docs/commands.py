"""Static checks of the shell commands in the documentation."""

import re
import subprocess
from functools import cache

from support.requirements import REPOSITORY_ROOT
from wardstar_cli.main import _LazyCommandGroup
from wardstar_hub.console import oidc_settings
from wardstar_hub.settings import ENV_PREFIX, HubSettings

_SUBSTITUTION_PATTERN = r"\$\(([^()]*)\)"
_WARDSTAR_CALL_PATTERN = r"(?:^|\s|bin/)wardstar ((?:[a-z]|--)[^|;&>]*)"
_REPOSITORY_PATH_PATTERN = r"(?<![\w/.-])(?:benchmarks|deploy|docs|examples|tests)/[\w./-]*"


def check_shell_line(line):
    """Assert that bash parses `line`, and that the repository paths, subcommands and options that it names exist."""
    parsed = subprocess.run(["bash", "-n", "-c", line], capture_output=True, text=True)
    assert parsed.returncode == 0, parsed.stderr
    check_wardstar_calls(line)
    for path in re.findall(_REPOSITORY_PATH_PATTERN, line):
        assert (REPOSITORY_ROOT / path).exists(), f"there is no {path}"
    if re.search(r"pytest .*(?<= )-s\b", line):
        assert "-n 0" in line, "pytest's workers swallow what -s would show; add -n 0"


def check_wardstar_calls(line):
    for part in (*re.findall(_SUBSTITUTION_PATTERN, line), re.sub(_SUBSTITUTION_PATTERN, "VALUE", line)):
        for call in re.findall(_WARDSTAR_CALL_PATTERN, part):
            path, tokens = (), call.split()
            while (
                tokens and re.fullmatch("[a-z]+", tokens[0]) and isinstance(_resolve_command(path), _LazyCommandGroup)
            ):
                path += (tokens.pop(0),)
                assert _resolve_command(path), f"there is no `wardstar {' '.join(path)}`"
            known_options = {
                name
                for parameter in _resolve_command(path).params
                for name in (*parameter.opts, *parameter.secondary_opts)
            }
            for option in re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", call):
                assert option in {*known_options, "--help", "--version"}, f"`wardstar {' '.join(path)}` has no {option}"


@cache
def _resolve_command(path):
    return (
        _resolve_command(path[:-1]).get_command(None, path[-1])
        if path
        else _LazyCommandGroup("wardstar_cli", "wardstar")
    )


def is_hub_export(line):
    return line.startswith(f"export {ENV_PREFIX}")


def check_hub_exports(lines, directory, monkeypatch):
    """Assert that the hub's settings read every variable that `lines` export. `_FILE` variables get a dummy secret."""
    (secret := directory / "secret").write_text("secret")
    exported = dict(pair.split("=", 1) for line in lines for pair in line.split()[1:])
    variables = {name: str(secret) if name.endswith("_FILE") else value for name, value in exported.items()}
    oidc_settings.read_oidc_settings(variables)
    with monkeypatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        loaded_fields = HubSettings.read(dir=directory).model_fields_set
    for name in variables:
        field = name.removeprefix(ENV_PREFIX).lower()
        assert field.startswith("oidc_") or {field, field.removesuffix("_file")} & loaded_fields, f"no hub reads {name}"
