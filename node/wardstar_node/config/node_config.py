"""The schema of node.yaml, which holds a site's settings, and the template for a new file."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from wardstar.document import Section, override_error_message
from wardstar.engine.messages import DEFAULT_MIN_COHORT, DEFAULT_MIN_SITES, SitePolicy
from wardstar.errors import InvalidInputError
from wardstar.sandbox.settings import SandboxSettings
from wardstar.spec.analysis import MAX_SITES, Delta, Epsilon, Name, Names, NoiseBy
from wardstar.spec.variables import coerce_to_list
from wardstar_node.config.datasets import EXAMPLE_DATASETS, DatasetSettings
from wardstar_node.config.secret import Secret

DEFAULT_EPSILON = 10.0
DEFAULT_DELTA = 1e-6


def parse_percent(value: Any) -> float:
    """Convert a percentage such as `2.5%` to a fraction, or raise InvalidInputError.

    The `%` sign is required, because a bare 0.5 could mean either 50% or 0.5%.
    """
    try:
        if str(value).strip().endswith("%") and 0 <= (percent := float(str(value).strip()[:-1])) <= 100:
            return percent / 100
    except ValueError:
        pass
    raise InvalidInputError("write a share of the budget with its sign, from 0% to 100%, such as 2.5%")


BudgetFraction = Annotated[float, BeforeValidator(parse_percent)]


class LifetimeBudget(Section):
    """The privacy budget for all private analyses over the node's lifetime."""

    epsilon: Epsilon = Field(default=DEFAULT_EPSILON, description="For all of the node's datasets together.")
    delta: Delta = Field(default=DEFAULT_DELTA, description="The probability that the ε bound does not hold.")


class StandingRule(Section):
    """A rule that approves private built-in analyses without a steward."""

    people: Names = Field(description="The requesters whose analyses it approves.")
    methods: Names = Field(description="The methods that it approves.")
    each: BudgetFraction = Field(
        description="The maximum cost of one analysis, as a share of the budget, such as `2%`."
    )
    total: BudgetFraction = Field(description="The maximum total cost that all rules may approve, such as `25%`.")


class NetworkSettings(Section):
    """Settings for the outbound connection to the hub."""

    proxy: str | None = Field(
        default=None, pattern=r"^https?://", repr=False, description="An HTTP proxy. Default: `HTTPS_PROXY`."
    )
    ca_file: Path | None = Field(default=None, description="A private CA for the hub's certificate, in PEM.")

    def resolve_ca_file(self, node_directory: Path) -> Path | None:
        """Return the path of `ca_file`, which is relative to `node_directory`, or None if it is not set."""
        return self.ca_file and node_directory / self.ca_file


class WebhookSettings(Section):
    """A webhook that is called when a request needs a steward's decision."""

    model_config = ConfigDict(hide_input_in_errors=True)

    url: Annotated[
        Annotated[str, Field(pattern=r"^https?://\S+$")] | Secret,
        override_error_message(
            "give an address that starts with https://, or {env: NAME} or {file: PATH} to keep it secret"
        ),
    ] = Field(repr=False, description="Give the address to post to.")
    proxy: str | None = Field(default=None, pattern=r"^https?://", repr=False, description="An HTTP proxy.")


EmailAddress = Annotated[
    str,
    Field(pattern=r"^[\w.+'-]+@[\w.-]+$"),
    override_error_message("must be a plain address, such as steward@hospital.example"),
]


class EmailSettings(Section):
    """An email that is sent when a request needs a steward's decision."""

    host: str = Field(description="Name the mail server.")
    port: int | None = Field(None, ge=1, le=65535, description="Its port. Default: 465 for `tls`, else 587.")
    security: Literal["starttls", "tls", "none"] = Field("starttls", description="How the connection is encrypted.")
    sender: EmailAddress = Field(description="The sender's address.")
    to: Annotated[tuple[EmailAddress, ...], Field(min_length=1), BeforeValidator(coerce_to_list)] = Field(
        description="The recipients."
    )
    user: str | None = Field(None, description="The SMTP user name.")
    password: Secret | None = Field(None, description="The password of `user`.")

    @model_validator(mode="after")
    def _validate_login(self) -> Self:
        if (self.user is None) != (self.password is None):
            raise ValueError("give both `user` and `password`, or neither")
        if self.password and self.security == "none":
            raise InvalidInputError.for_field(
                "security", "would send the password in the clear; write `starttls` or `tls`"
            )
        return self


class NotificationSettings(Section):
    """The channels that notify stewards of pending requests."""

    webhook: WebhookSettings | None = Field(default=None, description="Posts JSON, as to a chat.")
    email: EmailSettings | None = Field(default=None, description="Sends mail over SMTP.")


class NodeConfig(Section):
    """The contents of node.yaml."""

    noise_by: NoiseBy = Field(description="Write `hub` if you trust the hub's operator, or else `sites`.")
    budget: LifetimeBudget = Field(LifetimeBudget(), description="The lifetime privacy budget of each patient.")
    datasets: dict[Name, DatasetSettings] = Field({}, description="The datasets that researchers may analyse.")
    opt_outs: Path | None = Field(None, description="A file of patient ids to exclude, one per line.")
    allow_exact: bool = Field(False, description="Whether to consider analyses with no noise.")
    site_estimates: bool = Field(False, description="Whether estimates for this site alone may leave under its name.")
    min_cohort: int = Field(
        DEFAULT_MIN_COHORT, ge=1, le=1_000_000, description="The minimum patient count of an exact result."
    )
    min_sites: int = Field(
        DEFAULT_MIN_SITES, ge=1, le=MAX_SITES, description="The minimum number of sites in a secure sum."
    )
    colluders: int = Field(1, ge=1, le=MAX_SITES, description="How many other sites may collude with the hub.")
    rules: tuple[StandingRule, ...] = Field((), description="Approve private built-in analyses without asking.")
    sandbox: SandboxSettings = Field(SandboxSettings(), description="Where approved code runs.")
    network: NetworkSettings = Field(NetworkSettings(), description="The outbound connection to the hub.")
    notices: NotificationSettings = Field(NotificationSettings(), description="Notifications of pending requests.")

    @property
    def site_policy(self) -> SitePolicy:
        """The privacy settings that the node reports to the hub and enforces in each round."""
        return SitePolicy(self.noise_by, self.colluders, self.min_sites, self.min_cohort, self.site_estimates)


def render_config_template(noise_by: NoiseBy, budget: LifetimeBudget, network: NetworkSettings) -> str:
    """Return the text of a new, commented node.yaml with the given settings."""

    def format_network_setting(name: str, example: str) -> str:
        value = getattr(network, name)
        return f"# {name}: {example}" if value is None else f"{name}: {json.dumps(str(value), ensure_ascii=False)}"

    return f"""\
# This hospital's node. A running node picks up changes within a second.
# Relative paths start from this file's folder. Check your changes with `wardstar node doctor`.

# Who adds the noise to a sum.
#   hub:   the hub. Results are more precise, and protected against all but the hub's operator.
#   sites: every site adds a share. The budget then holds against the hub too.
noise_by: {noise_by}

# What all private analyses together may ever reveal about one patient. Settle on it before you
# first approve anything: the ledger is tuned to it then, and a later change buys less or costs more.
budget:
  epsilon: {budget.epsilon}
  delta: {budget.delta}

# What researchers may ask about, under the names that the federation has agreed.
datasets:
{EXAMPLE_DATASETS}
# A file with one patient id a line. These patients are left out of every analysis.
# opt_outs: opt-outs.txt

# Exact analyses have no noise and lie outside the budget. Each one, or its study, needs your approval.
allow_exact: false
# The fewest patients in an exact result. An exact cohort that differs here from an earlier one
# by fewer patients than this is held back for you.
min_cohort: {DEFAULT_MIN_COHORT}

# Whether estimates for this site alone, as in a forest plot, may leave under its name.
site_estimates: false

# The fewest sites, this one included, among which this site's answer is hidden.
min_sites: {DEFAULT_MIN_SITES}
# Under `noise_by: sites`: how many other sites might side with the hub. Every site whose key you
# have not confirmed (see `wardstar node peers`) is counted on top of these.
colluders: 1

# Standing rules approve private built-in analyses without asking you: up to `each` of the budget
# for one analysis, until all that rules have approved comes to `total`.
rules:
  # - people: [researcher-name]
  #   methods: [count, mean]
  #   each: 2%
  #   total: 25%

# How you hear that a request waits for you.
notices:
  # webhook: {{url: {{env: CHAT_WEBHOOK}}}}
  # email: {{host: mail.hospital.example, sender: wardstar@hospital.example, to: [steward@hospital.example]}}

# Where approved scripts run.
sandbox:
  runner: process      # or `container`, with `image:` naming one that you have approved
  seconds: 600         # for one round
  memory_mib: 4096

# The way out to the hub. HTTPS_PROXY is honoured too.
network:
  {format_network_setting("proxy", "http://proxy.hospital.example:3128")}
  {format_network_setting("ca_file", "hospital-ca.pem")}
"""
