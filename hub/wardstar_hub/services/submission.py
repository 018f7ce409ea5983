"""Resolution of a submission's defaults, and early rejection of submissions that no site could run."""

import time
from collections.abc import Mapping

from wardstar.api.catalogue import add_published_variables, parse_published_dictionary
from wardstar.api.node_messages import SiteProfile
from wardstar.engine.registry import get_method, is_script_method
from wardstar.engine.script import Script
from wardstar.engine.validation import ValidatedAnalysis, inherit_study_definitions, load_script, validate_within_study
from wardstar.errors import InvalidInputError
from wardstar.sandbox.handle import Runner
from wardstar.spec.analysis import Analysis, Study

Profiles = Mapping[str, SiteProfile | None]

_ALL_SOURCE_KINDS = ("fhir", "s3", "files")


def resolve_analysis_defaults(analysis: Analysis, study: Study | None, profiles: Profiles, runner: Runner) -> Analysis:
    """Return `analysis` with its dataset, sites, variables and script settings resolved.

    Defaults come from `study` and the sites' `profiles`. A script is loaded in a sandbox from `runner` to read its
    settings. Raise InvalidInputError if the analysis is invalid, exceeds its study, or violates a site's policy.
    """
    if study:
        defaults = {"dataset": analysis.dataset or study.dataset, "sites": analysis.sites or study.sites}
        analysis = inherit_study_definitions(analysis.model_copy(update=defaults), study)
    # Only a node's configuration may name the patient column.
    analysis = analysis.model_copy(update={"patient": None})
    if get_method(analysis.method).script:
        script = load_script(analysis, runner)
        analysis = _resolve_sites(analysis, profiles, ("s3", "files") if script.reads_raw_files else _ALL_SOURCE_KINDS)
        is_hub_trusted = all(
            profile.policy.noise_by == "hub" for profile in _get_selected_profiles(analysis, profiles).values()
        )
        validated = ValidatedAnalysis.validate_analysis(
            script.resolve_analysis(analysis, hub_is_trusted=is_hub_trusted)
        )
    else:
        analysis = _resolve_sites(analysis, profiles)
        dictionary_texts = {
            site: profile.dictionaries.get(analysis.dataset or "")
            for site, profile in _get_selected_profiles(analysis, profiles).items()
        }
        dictionaries = {
            site: parse_published_dictionary(text) if text else None for site, text in dictionary_texts.items()
        }
        validated = ValidatedAnalysis.validate_analysis(add_published_variables(analysis, dictionaries))
        _validate_code_is_packed(validated)
    if study:
        validate_within_study(study, validated)
    _validate_site_policies(validated.analysis, profiles, validated.script)
    return validated.analysis


def resolve_study_defaults(study: Study, profiles: Profiles) -> Study:
    """Return `study` with its dataset and sites resolved.

    Raise InvalidInputError if it has expired, or if a site does not offer the dataset or its policy forbids the study.
    """
    if study.expiry_timestamp < time.time():
        raise InvalidInputError.for_field("expires", "is in the past; give the study's last day")
    study = _resolve_sites(study, profiles)
    _validate_site_policies(study, profiles)
    return study


def _validate_code_is_packed(validated: ValidatedAnalysis) -> None:
    """Raise InvalidInputError if a param names a local .py file that the client has not packed.

    The client reads the researcher's code and builds the method's files. Without them the analysis would fail only
    after approval.
    """
    params, files = validated.analysis.params, validated.method.files
    if files and not (validated.code and all(map(params.get, files))):
        for name, value in params.items():
            if isinstance(value, str) and value.endswith(".py"):
                raise InvalidInputError.for_field(
                    f"params.{name}", "names a file on your machine; submit this with `wardstar run`"
                )


def _resolve_sites[Specification: (Analysis, Study)](
    specification: Specification, profiles: Profiles, source_kinds: tuple[str, ...] = _ALL_SOURCE_KINDS
) -> Specification:
    """Return `specification` with its dataset and sites filled in, considering only sources of `source_kinds`."""
    sites_by_dataset: dict[str, list[str]] = {}
    for site in specification.sites or profiles:
        if site not in profiles:
            raise InvalidInputError.for_field(
                "sites", f"there is no site `{site}`; use {', '.join(profiles) or 'one that has joined'}"
            )
        profile = profiles[site]
        for name, kind in profile.datasets.items() if profile else ():
            if kind in source_kinds:
                sites_by_dataset.setdefault(name, []).append(site)
    dataset = specification.dataset or (next(iter(sites_by_dataset)) if len(sites_by_dataset) == 1 else None)
    if dataset is None or dataset not in sites_by_dataset:
        problem = f"no site offers `{dataset}` in a form that this can read" if dataset else "is missing"
        hint = (
            f"use one of {', '.join(sorted(sites_by_dataset))}"
            if sites_by_dataset
            else "no site has a dataset to offer yet"
        )
        script_hint = (
            " (for a script, with --dataset or WARDSTAR_DATASET)"
            if isinstance(specification, Analysis) and is_script_method(specification.method)
            else ""
        )
        raise InvalidInputError.for_field("dataset", f"{problem}; {hint}{script_hint}")
    for site in specification.sites or ():
        if site not in sites_by_dataset[dataset]:
            problem = f"does not offer `{dataset}`" if profiles[site] else "has never been online"
            raise InvalidInputError.for_field("sites", f"{site} {problem}; use {', '.join(sites_by_dataset[dataset])}")
    return specification.model_copy(update={"dataset": dataset, "sites": tuple(sorted(sites_by_dataset[dataset]))})


def _get_selected_profiles(specification: Analysis | Study, profiles: Profiles) -> dict[str, SiteProfile]:
    return {site: profile for site in specification.sites or () if (profile := profiles[site])}


def _validate_site_policies(specification: Analysis | Study, profiles: Profiles, script: Script | None = None) -> None:
    selected_profiles = _get_selected_profiles(specification, profiles)
    for site, profile in selected_profiles.items():
        if len(selected_profiles) < profile.policy.min_sites:
            min_sites = profile.policy.min_sites
            raise InvalidInputError.for_field(
                "sites", f"{site} answers only among {min_sites} sites or more; add sites"
            )
        if specification.privacy == "exact" and not profile.allows_exact:
            distrusting_sites = [name for name, other in selected_profiles.items() if other.policy.noise_by == "sites"]
            hint = script.get_privacy_hint(distrusting_sites) if script else "give an epsilon, or ask its steward"
            raise InvalidInputError.for_field("privacy", f"{site} allows no exact analysis; {hint}")
