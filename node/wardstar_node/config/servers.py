"""Connection and authentication settings for a dataset's FHIR server or S3 bucket."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, field_validator, model_validator

from wardstar.document import Section
from wardstar.web.loopback import is_secure_url
from wardstar_node.config.secret import Secret


def _validate_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or any(character in url for character in "?# "):
        raise ValueError("expected an address such as https://host/path, with no `?`, `#` or space")
    if "@" in parts.netloc:
        raise ValueError("take the user and password out of the address, and give them as secrets")
    return url


VerbatimUrl = Annotated[str, AfterValidator(_validate_url)]
BaseUrl = Annotated[VerbatimUrl, AfterValidator(lambda url: url.rstrip("/"))]
TimeoutSeconds = Annotated[float, Field(gt=0, le=3600)]


class SecretSafeModel(Section):
    """A model whose validation errors never quote the input, which may contain a secret."""

    model_config = ConfigDict(hide_input_in_errors=True)


class BasicAuth(SecretSafeModel):
    """Credentials for HTTP Basic authentication."""

    user: str = Field(description="The account's name.")
    password: Secret = Field(description="Its password.")


class OAuth2Settings(SecretSafeModel):
    """A client of the OAuth2 client credentials grant."""

    token_url: VerbatimUrl = Field(description="The token endpoint.")
    client_id: str = Field(description="The registered client id.")
    client_secret: Secret = Field(description="The registered client secret.")
    secret_in: Literal["header", "body"] = Field("header", description="`body` is for servers that refuse HTTP Basic.")
    scope: str | None = Field(None, description="The scope to request.")


class SmartSettings(SecretSafeModel):
    """A SMART backend services client, which authenticates with a signed JWT."""

    token_url: VerbatimUrl = Field(description="The token endpoint.")
    client_id: str = Field(description="The registered client id.")
    private_key: Secret = Field(description="In PEM, with no password: RSA of 2048 bits or more, or P-384.")
    key_id: str = Field(description="The registered key's `kid`.")
    scope: str = Field("system/*.read", description="The scope to request.")


class FhirAuth(SecretSafeModel):
    """The authentication scheme of a FHIR server."""

    basic: BasicAuth | None = Field(None, description="HTTP Basic.")
    bearer: Secret | None = Field(None, description="A token.")
    oauth2: OAuth2Settings | None = Field(None, description="Client credentials.")
    smart: SmartSettings | None = Field(None, description="SMART backend services.")

    @model_validator(mode="after")
    def _validate_single_scheme(self) -> Self:
        if sum(scheme is not None for scheme in (self.basic, self.bearer, self.oauth2, self.smart)) != 1:
            raise ValueError("give exactly one of `basic`, `bearer`, `oauth2` and `smart`, or remove `auth`")
        return self


class ClientCertificate(SecretSafeModel):
    """A client certificate for mutual TLS."""

    file: Path = Field(description="The certificate, in PEM.")
    key_file: Path | None = Field(None, description="Its key, unless `file` holds that too.")
    password: Secret | None = Field(None, description="The key's password.")


class ExportSettings(SecretSafeModel):
    """Settings for reading a FHIR server by bulk `$export`."""

    level: Literal["patient", "system"] = Field("patient", description="`Patient/$export`, or `$export`.")
    group: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")] | None = Field(
        None, description="A Group's id."
    )
    origins: tuple[BaseUrl, ...] = Field((), description="Other servers that may hold the status or the files.")
    timeout: Annotated[float, Field(gt=0, le=7 * 86400)] = Field(3600, description="Seconds to wait for it.")

    @model_validator(mode="after")
    def _validate_single_scope(self) -> Self:
        if self.group and self.level == "system":
            raise ValueError("give either `group` or `level: system`")
        return self


class FhirSettings(SecretSafeModel):
    """The connection to a FHIR R4 server."""

    url: BaseUrl = Field(description="The server's base address.")
    auth: FhirAuth | None = Field(None, description="Exactly one scheme.")
    client_certificate: ClientCertificate | None = Field(None, description="For mutual TLS.")
    export: ExportSettings | None = Field(None, description="Or `true`. Reads by `$export`, and not by search.")
    ca_file: Path | None = Field(None, description="A private CA, in PEM. Default: the system's.")
    connect_timeout: TimeoutSeconds = Field(5, description="In seconds.")
    read_timeout: TimeoutSeconds = Field(60, description="In seconds.")

    @field_validator("export", mode="before")
    @classmethod
    def _parse_export_flag(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        try:
            return {} if TypeAdapter(bool).validate_python(value) else None
        except ValueError:
            raise ValueError("write `true` or `false`, or give its settings on the lines below") from None

    @model_validator(mode="after")
    def _require_tls_for_auth(self) -> Self:
        if self.auth:
            token_urls = [client.token_url for client in (self.auth.oauth2, self.auth.smart) if client]
            for url in (self.url, *token_urls, *(self.export.origins if self.export else ())):
                if not is_secure_url(url):
                    raise ValueError(f"`auth` would go to {url} in the clear; use https://")
        return self


class S3Settings(SecretSafeModel):
    """The connection to an S3 bucket."""

    bucket: str = Field(description="The bucket's name.")
    prefix: str = Field("", description="A directory prefix or one object's key. `a/b` does not include `a/bc`.")
    endpoint: BaseUrl | None = Field(None, description="The store's address. Default: AWS's.")
    region: str | None = Field(None, description="The bucket's region.")
    access_key: Secret | None = Field(None, description="The key's id. Default: boto3's credential chain.")
    secret_key: Secret | None = Field(None, description="The secret of `access_key`.")
    session_token: Secret | None = Field(None, description="For temporary keys.")
    path_style: bool | None = Field(None, description="Names the bucket in the path. Default: with an `endpoint`.")
    checksums: Literal["when_required", "when_supported"] = Field("when_required", description="As in boto3.")
    ca_file: Path | None = Field(None, description="A private CA, in PEM. Default: boto3's.")
    connect_timeout: TimeoutSeconds = Field(4, description="In seconds. A request is tried twice.")
    read_timeout: TimeoutSeconds = Field(30, description="In seconds.")

    @field_validator("bucket")
    @classmethod
    def _validate_bucket_name(cls, bucket: str) -> str:
        if not bucket or "/" in bucket:
            raise ValueError("give the bucket's name alone, and the path within it as `prefix`")
        return bucket

    @model_validator(mode="after")
    def _validate_key_pair(self) -> Self:
        if (self.access_key is None) != (self.secret_key is None) or (self.session_token and not self.access_key):
            raise ValueError("give both `access_key` and `secret_key`, or neither to use boto3's credential chain")
        return self
