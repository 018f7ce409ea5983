"""The hub's settings, from command-line flags and WARDSTAR_HUB_* environment variables."""

import os
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from wardstar.api.node_messages import POLL_SECONDS
from wardstar.document import validate_document
from wardstar.errors import InvalidInputError
from wardstar.sandbox.settings import SandboxSettings
from wardstar.web.loopback import LOOPBACK_HOSTS

ENV_PREFIX = "WARDSTAR_HUB_"


def get_variable_name(name: str) -> str:
    """Return the name of the environment variable for the setting `name`."""
    return ENV_PREFIX + name.upper()


class StoreSettings(BaseSettings):
    """The locations and credentials of the hub's database and object store."""

    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    dir: Path
    database_url: SecretStr | None = Field(
        None, description="`postgresql://USER[:PASSWORD]@HOST[:PORT]/NAME[?sslrootcert=FILE]`. Default: SQLite."
    )
    database_password: SecretStr | None = Field(None, description="If the address holds none.")
    s3_bucket: str | None = None
    s3_prefix: str = ""
    s3_endpoint: str | None = Field(None, pattern="^https?://")
    s3_region: str | None = None
    s3_ca_file: Path | None = None
    s3_access_key: SecretStr | None = Field(None, description="Leave it out for a role. Default: boto3's search.")
    s3_secret_key: SecretStr | None = Field(None, description="Goes with the access key.")

    @classmethod
    def read(cls, **flags: Any) -> Self:
        """Build the settings from `flags`, the environment and secret files. A flag that is None counts as unset.

        Raise InvalidInputError, naming the environment variable of each invalid setting.
        """
        overrides = {name: value for name, value in flags.items() if value is not None}
        secret_names = (name for name, field in cls.model_fields.items() if field.annotation == SecretStr | None)
        overrides |= {name: secret for name in secret_names if (secret := _read_secret_file(name))}
        try:
            return cls(**overrides)
        except ValidationError as error:
            lines = (
                "".join(f"{get_variable_name(str(name))}: " for name in detail["loc"])
                + detail["msg"].removeprefix("Value error, ")
                for detail in error.errors()
            )
            raise InvalidInputError("\n".join(lines)) from None

    @model_validator(mode="after")
    def _validate_store(self) -> Self:
        if self.s3_bucket and not self.database_url:
            raise ValueError(f"an S3 bucket requires PostgreSQL; set {get_variable_name('database_url')} too")
        if bool(self.s3_access_key) != bool(self.s3_secret_key):
            raise ValueError(
                f"set both {get_variable_name('s3_access_key')} and {get_variable_name('s3_secret_key')}, or neither"
            )
        return self


class HubSettings(StoreSettings):
    """The settings of `wardstar hub serve`."""

    host: str = "127.0.0.1"
    port: int = 8443
    url: str | None = None
    certificate: Path | None = None
    key: Path | None = None
    behind_proxy: bool = False
    hold_seconds: float = Field(POLL_SECONDS, ge=0.5, le=40)
    log_format: Literal["text", "json"] = "text"
    retention_days: float | None = Field(None, gt=0, allow_inf_nan=False)
    sandbox_image: str | None = None
    sandbox_seconds: float = 600
    sandbox_memory_mib: int = 4096
    peer_host: str = "127.0.0.1"
    peer_port: int = 0
    lease_seconds: float = Field(15, ge=1, le=600)

    @property
    def sandbox(self) -> SandboxSettings:
        """The settings of the sandbox in which aggregator scripts run."""
        limits = {
            "runner": "container" if self.sandbox_image else "process",
            "image": self.sandbox_image,
            "seconds": self.sandbox_seconds,
            "memory_mib": self.sandbox_memory_mib,
        }
        return validate_document(SandboxSettings, limits, within="sandbox")

    @model_validator(mode="after")
    def _validate_addresses(self) -> Self:
        if self.url is None and (self.behind_proxy or self.certificate or self.host not in LOOPBACK_HOSTS):
            raise ValueError("add --url, the address at which others reach the hub, such as https://hub.example")
        if self.url and not (self.url.startswith("https://") and urlsplit(self.url).hostname):
            raise ValueError("--url must be an address that starts with https://")
        if (self.key and not self.certificate) or (self.certificate and self.behind_proxy):
            raise ValueError("give --certificate with its --key, or --behind-proxy, or neither")
        if self.peer_host in ("0.0.0.0", "::"):
            raise ValueError("--peer-host is where other replicas reach this one; give this machine's own address")
        return self


def _read_secret_file(name: str) -> str | None:
    """Return the secret in the file that the setting's `_FILE` variable names, or None if that is unset."""
    file_variable = get_variable_name(f"{name}_file")
    if not (path := os.environ.get(file_variable)):
        return None
    if os.environ.get(get_variable_name(name)):
        raise InvalidInputError(f"both {get_variable_name(name)} and {file_variable} are set; remove one")
    try:
        secret = Path(path).read_text().strip()
    except (OSError, UnicodeDecodeError) as error:
        # Omit the path: it may be the secret itself, set in the wrong variable.
        raise InvalidInputError(
            f"{file_variable} names no readable text file ({type(error).__name__}); check the path"
        ) from None
    if not secret:
        raise InvalidInputError(f"the file that {file_variable} names is empty; put the secret in it")
    return secret
