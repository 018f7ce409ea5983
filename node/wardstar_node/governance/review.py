"""Human-readable descriptions of a request for the steward who decides on it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from wardstar.data.findings import get_counts_by_label
from wardstar.data.opt_outs import get_patient_ids
from wardstar.data.readers.values import parse_labels
from wardstar.data.snapshot import PATIENT_TABLE
from wardstar.engine.validation import inherit_study_definitions
from wardstar.errors import SiteRefusedError, SourceError
from wardstar.spec.analysis import Analysis, Budget, Study
from wardstar.spec.cohorts.descriptions import describe_conditions, describe_definitions, format_value
from wardstar_node.datasets import opt_outs, snapshots
from wardstar_node.governance.overlap import Overlap, compute_cohort_fingerprints, find_overlaps
from wardstar_node.governance.policy import get_opt_out_limitation
from wardstar_node.node import Node
from wardstar_node.store.requests import RequestRecord


@dataclass
class Review:
    """What the steward sees before deciding: labelled facts, user code, data-quality counts and cohort overlaps."""

    facts: dict[str, str]
    code: str | None = None
    quality: dict[str, int] = field(default_factory=dict)
    """Exact data-quality counts. They are never sent to the hub."""
    overlaps: list[Overlap] = field(default_factory=list)
    warning_labels: set[str] = field(default_factory=set)
    """The labels of the facts that the console highlights."""

    def add_warning(self, label: str, text: str) -> None:
        """Add `text` as the fact `label`, and mark it as a warning."""
        self.facts[label] = text
        self.warning_labels.add(label)


def format_headline(record: RequestRecord) -> str:
    """Return a one-line summary of the request, such as `mean of age on heart`."""
    specification = record.specification
    if isinstance(specification, Study):
        return f"study on {specification.dataset}"
    if record.is_script:
        return f"script on {specification.dataset}"
    columns = ", ".join(record.job.input_columns)
    subject = f"{specification.method} of {columns}" if columns else specification.method
    return f"{subject} on {specification.dataset}"


def format_cost(node: Node, record: RequestRecord) -> str:
    """Return the request's unit cost as a percentage of the budget, or `exact` if it has none."""
    unit_cost, max_count = node.ledger.compute_cost(record)
    if not unit_cost:
        return "exact"
    return node.ledger.format_percent(unit_cost) + (" a round" if max_count > 1 else "")


def build_review(node: Node, record: RequestRecord, cap: float | None = None) -> Review:
    """Build the review of a request. `cap` is a proposed maximum cost as a fraction of the lifetime budget."""
    specification = record.specification
    facts = {
        "Request": f"{record.id}: {format_headline(record)} ({record.state})",
        "Asked by": f"{record.requester}, as the hub says",
        "Purpose": specification.purpose or (f"that of study {record.study}" if record.study else "none given"),
        "Sites": ", ".join(specification.sites or ()),
        "Valid until": f"{datetime.fromtimestamp(record.expires, UTC):%Y-%m-%d}",
        **(
            _describe_study(specification)
            if isinstance(specification, Study)
            else _describe_analysis(record, specification)
        ),
        **describe_definitions(specification),
        "Who is trusted": _describe_trust(node, record),
        "Cost": _describe_cost(node, record, record.cap if cap is None else cap * node.ledger.limit),
    }
    review = Review(facts, _get_source_code(record))
    if record.state == "held" and record.hold:
        review.add_warning("Held back", f"because {record.hold}")
    if record.is_open:
        try:
            if limitation := get_opt_out_limitation(node, record):
                review.add_warning("Opt-outs", f"CANNOT BE APPLIED, because {limitation}")
            elif node.config.opt_outs:
                facts["Opt-outs"] = f"applied ({len(opt_outs.load_current_opt_outs(node))} on the list)"
            _inspect_data(node, record, review)
            if not record.is_script:
                snapshot_time = datetime.fromtimestamp(snapshots.get_snapshot_time(node, record), UTC)
                facts["Data"] = f"as of {snapshot_time:%Y-%m-%d %H:%M} UTC"
        except (SiteRefusedError, SourceError) as error:
            review.add_warning("Data", f"CANNOT BE READ: {error}")
    return review


def _get_source_code(record: RequestRecord) -> str | None:
    code = (record.job.script or record.job.code) if record.kind == "analysis" else None
    return code.source if code else None


def _describe_study(study: Study) -> dict[str, str]:
    return {
        "Ethics": study.ethics,
        "Columns": ", ".join(study.all_columns) or "none",
        **({"Event tables": f"{', '.join(study.all_tables)}, with all their columns"} if study.all_tables else {}),
        "What leaves": "masked shares of sums over these columns, for any built-in method that the requester "
        "runs in this study. You will be asked again only for code, or an exact analysis with definitions or models "
        "of its own or a cohort close to an earlier one",
    }


def _describe_analysis(record: RequestRecord, analysis: Analysis) -> dict[str, str]:
    facts = {"What leaves": record.job.method.leaves}
    if script := record.job.script:
        return facts | script.build_review_facts(analysis)
    settings = analysis.params | analysis.model_dump(include={"rows_per_patient", "dropouts"}, exclude_defaults=True)
    if code := record.job.code:
        settings = {name: value for name, value in settings.items() if value != code.source}
        facts["Code"] = (
            f"SHA-256 {code.digest}; it runs in the sandbox, on the columns below. The bound on a patient's "
            "influence is kept beside this code, so it is declared, not enforced: check what the code does"
        )
    if settings:
        facts["Settings"] = "; ".join(f"{name} {format_value(value)}" for name, value in settings.items())
    if record.job.method.samples:
        facts["Samples"] = "its sums may be over random samples of the patients"
    if analysis.where:
        facts["Cohort"] = describe_conditions(analysis.where)
    if analysis.variables:
        facts["Variables"] = "; ".join(
            f"{name}: {format_value(variable.to_document())}" for name, variable in analysis.variables.items()
        )
    return facts | {f"Predicted {name}": str(model) for name, model in analysis.predict.items()}


def _describe_trust(node: Node, record: RequestRecord) -> str:
    privacy = record.specification.privacy
    if record.is_script:
        return "the script's author, and the hub's operator, who could see this site's own result"
    if _get_source_code(record):
        return "the code's author, who could make it send more than it should, and the hub's operator"
    if not isinstance(privacy, Budget):
        return "the requester and the hub's operator, who both see exact sums over the sites"
    site_policy = record.participant.policy if record.participant else node.config.site_policy
    if "sites" not in (site_policy.noise_by, privacy.noise_by):
        return "the hub's operator, who could see the sum over all sites before the hub adds its noise"
    peers = set(record.specification.sites or ()) - {node.credentials.site}
    colluder_count = site_policy.count_colluders(peers, node.peers.get_confirmed_sites())
    if colluder_count == len(peers):
        return "nobody: this site adds all the noise that its patients need"
    return f"not the hub; of the other {len(peers)} sites, {len(peers) - colluder_count} must add their share of noise"


def _describe_cost(node: Node, record: RequestRecord, cap: float | None) -> str:
    ledger, privacy = node.ledger, record.specification.privacy
    if not isinstance(privacy, Budget):
        description = "none, because it is EXACT: it lies outside the privacy guarantee"
        if record.is_script and record.job.round_epsilon:
            description += ". Its noise does not count, since a site does not trust the hub or not every round gets it"
        return description
    unit_cost, max_count = ledger.compute_cost(record)
    if not record.is_open or record.reserved:
        return f"{ledger.format_percent(record.spent)} of the budget so far"
    free_text = f"{ledger.format_percent(max(ledger.limit - ledger.committed, 0))} is free"
    budget_source = f", out of the share of study {record.study}" if record.study else f"; {free_text}"
    if max_count == 1:
        return f"{ledger.format_percent(unit_cost)} of the budget (ε = {privacy.epsilon:g}){budget_source}"
    affordable_rounds = ledger.count_affordable_charges(record, cap)
    return (
        f"{ledger.format_percent(unit_cost)} of the budget a round, for up to {affordable_rounds} rounds: "
        f"{ledger.format_percent(unit_cost * affordable_rounds)} in all{budget_source}. "
        "Set a cap (--up-to) to allow less"
    )


def _inspect_data(node: Node, record: RequestRecord, review: Review) -> None:
    """Add data-quality counts and overlaps to `review`. A script has none: its query runs only after approval."""
    specification = record.specification
    if isinstance(specification, Study):
        table = snapshots.ensure_snapshot(node, record).read(PATIENT_TABLE, specification.all_columns)
        review.quality = {"rows": table.num_rows} | {
            f"{name}: missing": parse_labels(table[name]).null_count for name in specification.all_columns
        }
        if specification.has_definitions:
            derivation = snapshots.load_derivation(
                node, record, inherit_study_definitions(Analysis(method="count"), specification)
            )
            review.quality |= get_counts_by_label(derivation.findings)
    elif not record.is_script:
        opted_out_ids = opt_outs.load_current_opt_outs(node)
        encoded, table = snapshots.load_cohort(node, record, opted_out_ids)
        review.quality = get_counts_by_label(encoded.findings)
        if opted_out_ids and (patient_column := node.get_dataset_settings(record).patient_column):
            all_patients = snapshots.ensure_snapshot(node, record).read(PATIENT_TABLE, [patient_column])
            count_before, count_after = (
                len(get_patient_ids(patient_table, patient_column).unique()) for patient_table in (all_patients, table)
            )
            review.quality[f"patients who match one of the {len(opted_out_ids)} opt-outs"] = count_before - count_after
        if specification.privacy == "exact" and record.state != "ready":
            fingerprints = compute_cohort_fingerprints(encoded, table)
            review.overlaps = find_overlaps(
                node.cohort_repository, specification.dataset or "", fingerprints, node.config.min_cohort
            )
