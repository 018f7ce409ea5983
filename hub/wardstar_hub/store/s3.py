"""The S3 implementation of the object store, which replicas share."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from wardstar.filesystem import Buffer, create_private_directory
from wardstar_hub.settings import StoreSettings
from wardstar_hub.store.objects import SCRATCH_DIRECTORY, ObjectInfo


class S3ObjectStore:
    """An object store under a key prefix in an S3 bucket."""

    def __init__(self, settings: StoreSettings) -> None:
        """Create the client and empty the scratch directory. The caller must hold the lock on the hub's directory."""
        self._bucket_name = settings.s3_bucket
        self._prefix = (settings.s3_prefix.strip("/") + "/").lstrip("/")
        self._scratch_directory = settings.dir / SCRATCH_DIRECTORY
        shutil.rmtree(self._scratch_directory, ignore_errors=True)
        create_private_directory(self._scratch_directory)
        credentials = (key.get_secret_value() for key in (settings.s3_access_key, settings.s3_secret_key) if key)
        ca_file = settings.s3_ca_file and str(settings.s3_ca_file)
        self._client = boto3.Session(*credentials, region_name=settings.s3_region).client(
            "s3",
            endpoint_url=settings.s3_endpoint,
            verify=ca_file or True,
            config=Config(
                connect_timeout=10,
                # For an https:// proxy, urllib3's default context would apply VERIFY_X509_STRICT; botocore's does not.
                proxies_config={"proxy_ca_bundle": ca_file} if ca_file else None,
                retries={"mode": "standard"},
                max_pool_connections=32,
                # Many S3-compatible stores reject the checksums that boto3 adds by default.
                request_checksum_calculation="when_required" if settings.s3_endpoint else None,
            ),
        )

    def put(self, key: str, frames: Iterable[Buffer]) -> None:
        """Buffer `frames` in a temporary file in the scratch directory, and upload it."""
        with TemporaryFile(dir=self._scratch_directory) as file, self._translate_errors():
            file.writelines(frames)
            file.seek(0)
            self._client.upload_fileobj(file, self._bucket_name, self._prefix + key)

    def get(self, key: str) -> bytes:
        """Download the object `key` into memory."""
        with self._translate_errors():
            content: bytes = self._client.get_object(Bucket=self._bucket_name, Key=self._prefix + key)["Body"].read()
        return content

    def list_objects(self, prefix: str) -> dict[str, ObjectInfo]:
        """Fetch every page of the bucket's listing of `prefix`."""
        full_prefix = f"{self._prefix}{prefix}/"
        with self._translate_errors():
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket_name, Prefix=full_prefix)
            return {
                item["Key"].removeprefix(full_prefix): ObjectInfo(item["Size"], item["LastModified"].timestamp())
                for page in pages
                for item in page.get("Contents", ())
            }

    def delete_object(self, key: str) -> None:
        """Send one DeleteObject request, which also succeeds for a missing key."""
        with self._translate_errors():
            self._client.delete_object(Bucket=self._bucket_name, Key=self._prefix + key)

    def delete_prefix(self, prefix: str) -> None:
        """List the objects under `prefix`, and delete them with one request each."""
        for relative_key in self.list_objects(prefix):
            self.delete_object(f"{prefix}/{relative_key}")

    @contextmanager
    def open_as_path(self, key: str) -> Iterator[Path]:
        """Download the object `key` to the scratch directory, and delete the copy on exit."""
        with TemporaryDirectory(dir=self._scratch_directory) as name:
            with self._translate_errors(), (path := Path(name, "file")).open("wb") as file:
                body = self._client.get_object(Bucket=self._bucket_name, Key=self._prefix + key)["Body"]
                file.writelines(body.iter_chunks(1 << 20))
            yield path

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert boto3's errors to OSError.

        Only a response's error code is kept, as its message may quote the access key.
        """
        try:
            yield
        except ClientError as error:
            code = error.response.get("Error", {}).get("Code")
            error_type = FileNotFoundError if code == "NoSuchKey" else OSError
            raise error_type(f"the bucket `{self._bucket_name}` answered {code}") from None
        except BotoCoreError as error:
            raise OSError(f"cannot use the bucket `{self._bucket_name}`: {error}") from None
