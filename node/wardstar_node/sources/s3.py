"""A data source that reads one S3 object, or all objects under a prefix."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any

import boto3
from botocore import exceptions
from botocore.config import Config

from wardstar.data.readers.delimited import DecimalMark
from wardstar.data.readers.formats import check_file_size
from wardstar.data.sources.files import FileSource
from wardstar.errors import SourceError
from wardstar_node.config.servers import S3Settings

_ERROR_HINTS = {
    "NoSuchBucket": "check `bucket`",
    "InvalidAccessKeyId": "check `access_key`",
    "SignatureDoesNotMatch": "check `secret_key`",
    "ExpiredToken": "renew the keys",
    "AccessDenied": "allow these keys s3:ListBucket and s3:GetObject",
    "RequestTimeTooSkewed": "set this machine's clock",
    "InvalidObjectState": "restore the archived objects",
    "NoSuchKey": "its objects changed while they were read; try again",
    "PreconditionFailed": "its objects changed while they were read; try again",
}


class S3Source(FileSource):
    """A file source whose files are the objects under the configured bucket and prefix."""

    def __init__(
        self,
        settings: S3Settings,
        base_directory: Path,
        patient: str | None = None,
        *,
        encoding: str = "utf-8",
        decimal: DecimalMark | None = None,
        sheet: str | None = None,
        columns: Sequence[str] = (),
    ) -> None:
        self._prefix = settings.prefix.lstrip("/")
        super().__init__(f"s3://{settings.bucket}/{self._prefix}", patient, encoding, decimal, sheet, columns)
        self._settings = settings
        self._base_directory = base_directory
        self._client: Any = None
        self._objects_by_key: dict[str, dict[str, Any]] = {}

    def _list_keys(self) -> list[str]:
        directory_prefix = self._prefix and self._prefix.removesuffix("/") + "/"
        with self._translate_errors():
            self._client = self._create_client()
            objects_by_key = {
                s3_object["Key"].removeprefix(directory_prefix): s3_object
                for s3_object in self._iter_objects(directory_prefix)
            }
            if not objects_by_key and directory_prefix != self._prefix:
                exact_matches = (
                    s3_object for s3_object in self._iter_objects(self._prefix) if s3_object["Key"] == self._prefix
                )
                objects_by_key = {s3_object["Key"].rpartition("/")[2]: s3_object for s3_object in exact_matches}
        self._objects_by_key = objects_by_key
        return list(objects_by_key)

    def _iter_objects(self, prefix: str) -> Iterator[dict[str, Any]]:
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._settings.bucket, Prefix=prefix)
        for page in pages:
            if page.get("IsTruncated") and not page.get("NextContinuationToken"):
                raise SourceError(
                    f"{self.location}: the object listing is truncated; the store must support ListObjectsV2"
                )
            yield from (
                s3_object for s3_object in page.get("Contents", ()) if not s3_object["Key"].endswith(("/", "_$folder$"))
            )

    def _read_file(self, key: str) -> bytes:
        check_file_size(self._objects_by_key[key]["Size"], key)
        with self._open_file(key) as body:
            return bytes(body.read())

    @contextmanager
    def _open_file(self, key: str) -> Iterator[IO[bytes]]:
        s3_object = self._objects_by_key[key]
        # Require the listed ETag, so that one table cannot mix objects from two uploads.
        precondition = {"IfMatch": s3_object["ETag"]} if s3_object.get("ETag") else {}
        with self._translate_errors():
            response = self._client.get_object(Bucket=self._settings.bucket, Key=s3_object["Key"], **precondition)
            with closing(response["Body"]) as body:
                yield body

    def _get_file_version(self, key: str) -> object:
        return [str(self._objects_by_key[key].get(name)) for name in ("Size", "ETag", "LastModified")]

    def _create_client(self) -> Any:
        settings = self._settings
        access_key, secret_key, token = (
            secret and secret.read(self._base_directory)
            for secret in (settings.access_key, settings.secret_key, settings.session_token)
        )
        path_style = settings.endpoint is not None if settings.path_style is None else settings.path_style
        ca_file = settings.ca_file and str(self._base_directory / settings.ca_file.expanduser())
        return boto3.Session(access_key, secret_key, token, settings.region).client(
            "s3",
            endpoint_url=settings.endpoint,
            verify=ca_file,
            config=Config(
                s3={"addressing_style": "path" if path_style else "virtual"},
                request_checksum_calculation=settings.checksums,
                response_checksum_validation=settings.checksums,
                connect_timeout=settings.connect_timeout,
                read_timeout=settings.read_timeout,
                # Bypass the hub's proxy for plain HTTP, where it could read patient records.
                proxies={} if (settings.endpoint or "").lower().startswith("http:") else None,
                # For an https:// proxy, urllib3's default context would apply VERIFY_X509_STRICT; botocore's does not.
                proxies_config={"proxy_ca_bundle": ca_file} if ca_file else None,
                retries={"mode": "standard", "total_max_attempts": 2},
            ),
        )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert boto3 errors to SourceError without their message text, which can quote a key."""
        try:
            yield
        except exceptions.ClientError as error:
            code = str(error.response.get("Error", {}).get("Code"))[:64]
            hint = _ERROR_HINTS.get(code, "check `endpoint`, `region` and `path_style`")
            raise SourceError(f"{self.location}: the store answered {code}; {hint}") from None
        except exceptions.NoCredentialsError:
            raise SourceError(f"{self.location}: no keys were found; set `access_key` and `secret_key`") from None
        except exceptions.SSLError:
            raise SourceError(f"{self.location}: TLS failed; check `endpoint`, and set `ca_file` to its CA") from None
        except (exceptions.BotoCoreError, ValueError) as error:
            raise SourceError(
                f"{self.location} cannot be reached ({type(error).__name__}); "
                "check `endpoint`, `region` and `bucket`, and that the store is running"
            ) from None
