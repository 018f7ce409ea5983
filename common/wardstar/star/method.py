"""FLAME's Star pattern as a method, with analyzers at the sites and an aggregator at the hub."""

import re
from pathlib import PureWindowsPath
from typing import Any

from wardstar.method import Federation, Method
from wardstar.star.results import split_outputs, to_json_value
from wardstar.star.script import StarScript
from wardstar.star.settings import ScriptParams, ScriptSettings


def run_until_converged(federation: Federation, settings: ScriptSettings) -> tuple[Any, str | None]:
    """Run rounds until the script converges. Return the final result, and a warning if a limit stopped it first."""
    aggregator, laplace = federation.aggregator, settings.laplace
    assert aggregator is not None
    round_noise = laplace if settings.noise == "every_round" else None
    released = aggregator.resume()
    max_rounds = min(settings.max_rounds, federation.granted_rounds or settings.max_rounds)
    limit_description = "its round limit" if max_rounds == settings.max_rounds else "a site's budget"
    stop_warning: str | None = (
        f"The script had not converged when {limit_description} stopped it, after {max_rounds} rounds."
    )
    for _ in range(max_rounds):
        released = federation.gather(released, aggregator.aggregate, round_noise)
        converged = aggregator.has_converged(released)
        if federation.remember(converged.__bool__):
            stop_warning = None
            break
    if laplace and not round_noise:
        released = federation.perturb(released, laplace)
    return released, stop_warning


def run_script(federation: Federation, params: ScriptParams) -> Any:
    """Run the script, attach its outputs as files, and return its result as JSON-compatible values."""
    assert params.settings is not None
    result, stop_warning = run_until_converged(federation, params.settings)
    outputs, warnings = split_outputs(result, params.settings)
    for warning in filter(None, [stop_warning, *warnings, _describe_privacy_limits(federation, params.settings)]):
        federation.warn(warning)
    names = [re.sub(r"[^\w.-]|^\.", "_", PureWindowsPath(output.filename or "").name)[-200:] for output in outputs]
    are_names_usable = all(names) and len({name.casefold() for name in names}) == len(names)
    for output, name in zip(outputs, names, strict=True):
        federation.attach(name if are_names_usable else output.default_name, output.to_bytes())
    return to_json_value(result)


def _describe_privacy_limits(federation: Federation, settings: ScriptSettings) -> str:
    if not federation.exact:
        return "The sensitivity is declared by the script, not enforced, and its aggregator saw each site's result."
    if settings.can_be_private:
        return (
            "This is noised, but outside the privacy guarantee: it ran as an exact analysis, "
            "because you asked for one or a site does not trust the hub."
        )
    subject = "Its proxies ran at the hub, and" if settings.num_proxy_nodes else "Its aggregator"
    return f"This is an exact analysis, outside the privacy guarantee. {subject} saw each site's result."


method = Method(
    summary="A FLAME Star script: your own analyzer and aggregator.",
    leaves="whatever the script's analyzer returns, unmasked, to the script's aggregator at the hub",
    params=ScriptParams,
    run=run_script,
    script=StarScript,
    has_predictable_precision=False,
)
