"""The identity provider's settings, from WARDSTAR_HUB_OIDC_* environment variables."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, FilePath, field_validator, model_validator

from wardstar.api.schemas import Role
from wardstar.document import Section, validate_document
from wardstar.errors import InvalidInputError
from wardstar.web.loopback import is_secure_url

OIDC_ENV_PREFIX = "WARDSTAR_HUB_OIDC_"


class OidcSettings(Section):
    """The OpenID Connect client, and the mapping from claims to roles."""

    issuer: str = Field(description="Give the provider's address, exactly as its `iss` claim has it.")
    client_id: str = Field(description="Give the id under which the provider knows this hub.")
    client_secret: str | None = Field(None, repr=False, description="Leave it out for a public client.")
    client_secret_file: FilePath | None = Field(None, description="A file that holds that secret.")
    scopes: str = Field("profile", description="Asked for beside `openid`, separated by spaces.")
    name_claim: str = Field("preferred_username", description="Where a person's name starts from.")
    roles_claim: str = Field("roles", description="A claim, or a path such as `realm_access.roles`.")
    operator: str | None = Field(None, description="The value of that claim which grants this role.")
    auditor: str | None = Field(None, description="Likewise, if `operator` does not match.")
    researcher: str | None = Field(None, description="Likewise, if neither does. Give at least one of the three.")
    ca_file: FilePath | None = Field(None, description="For a provider under a private CA. Default: the system's.")

    @field_validator("issuer")
    @classmethod
    def _validate_issuer(cls, issuer: str) -> str:
        if not is_secure_url(issuer):
            raise ValueError("must be an address that starts with https://")
        return issuer

    @model_validator(mode="after")
    def _validate_role_mapping(self) -> Self:
        if not (self.operator or self.auditor or self.researcher):
            raise InvalidInputError.for_field(
                "researcher", "is missing; give the role or group at the provider that grants it"
            )
        return self

    @property
    def secret(self) -> str | None:
        """The client secret, read from `client_secret_file` if that is set."""
        return self.client_secret_file.read_text().strip() if self.client_secret_file else self.client_secret

    def resolve_role(self, claims: Mapping[str, Any]) -> Role | None:
        """Return the first of operator, auditor and researcher that `claims` grant, or None.

        `roles_claim` is either a claim name that may contain dots, such as a URL, or a path such as
        `realm_access.roles`.
        """
        claim_value: Any = claims
        for part in [self.roles_claim] if self.roles_claim in claims else self.roles_claim.split("."):
            claim_value = claim_value.get(part) if isinstance(claim_value, Mapping) else None
        claim_value = claim_value if isinstance(claim_value, list | dict) else [claim_value]
        values_by_role: dict[Role, str | None] = {
            "operator": self.operator,
            "auditor": self.auditor,
            "researcher": self.researcher,
        }
        return next((role for role, value in values_by_role.items() if value and value in claim_value), None)


def read_oidc_settings(environment: Mapping[str, str]) -> OidcSettings | None:
    """Return the settings in `environment`, or None if none is set. Raise InvalidInputError if they are invalid."""
    values = {
        name.removeprefix(OIDC_ENV_PREFIX).lower(): value
        for name, value in environment.items()
        if name.startswith(OIDC_ENV_PREFIX) and value
    }
    try:
        return validate_document(OidcSettings, values) if values else None
    except InvalidInputError as error:
        raise InvalidInputError(
            "\n".join(f"{OIDC_ENV_PREFIX}{name.upper()}: {problem}" for name, problem in error.fields)
        ) from None
