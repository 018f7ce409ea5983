"""Joining a hub and renewing the node's keys. Both operations can be repeated after an interruption."""

import secrets
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from wardstar.api.connection import HubCredentials, hash_token
from wardstar.api.node_messages import TokenRegistration, encode_message
from wardstar.document import load_document, read_bounded_file
from wardstar.errors import InvalidInputError, WardstarError
from wardstar.filesystem import create_private_directory, lock_directory, write_atomically
from wardstar.privacy.keys import Identity, compute_fingerprint
from wardstar_node.config.credentials import NodeCredentials
from wardstar_node.config.node_config import NodeConfig
from wardstar_node.governance import rollback_detection
from wardstar_node.node import CONFIG_FILE, Node, connect_to_hub
from wardstar_node.store import database
from wardstar_node.store.audit import AuditAction

_JOIN_MARKER_FILE = "joining"
"""Exists while the node has a token but has not yet checked the hub for a checkpoint of an earlier ledger."""


def join_hub(directory: Path, invitation: str, steward: str) -> Node:
    """Redeem `invitation` and return the node. `directory` must already contain node.yaml.

    A node that joins again keeps its ledger and its identity key.
    """
    network = load_document(NodeConfig, directory / CONFIG_FILE).network
    invitation_access = HubCredentials.from_key(invitation, network.proxy, network.resolve_ca_file(directory))
    with lock_directory(directory):
        credentials = NodeCredentials.read(directory)
        if credentials is None:
            (directory / database.DATABASE_FILE).touch(0o600)
            credentials = NodeCredentials("", invitation_access, Identity.generate(), secrets.token_bytes(32))
            credentials.write(directory)
        # The token is deterministic, so a retry with the same invitation registers the same one.
        token = hash_token(credentials.hmac_key.hex() + invitation_access.token)
        with connect_to_hub(structs.replace(credentials, access=invitation_access), network, directory) as hub:
            response = hub.post("/v1/node/join", content=encode_message(TokenRegistration(hash_token(token))))
        site = response.json()["site"]
        write_atomically(directory / _JOIN_MARKER_FILE, [])
        structs.replace(credentials, site=site, access=replace(invitation_access, token=token)).write(directory)
    node = Node(directory)
    node.audit.append_audit_entry(
        steward,
        AuditAction.HUB_JOINED,
        site,
        hub=invitation_access.url,
        fingerprint=compute_fingerprint(credentials.identity.public_key),
    )
    with node.connect() as hub:
        if rollback_detection.is_foreign_checkpoint(node, hub.get("/v1/node/mark").content):
            rollback_detection.require_settlement(node, steward, AuditAction.LEDGER_REPLACED)
    (directory / _JOIN_MARKER_FILE).unlink()
    return node


def open_or_join_node(directory: Path, invitation_file: Path | None, steward: str) -> Node:
    """Open the node for an unattended start, joining first if necessary.

    A node that has already joined never reads `invitation_file`.
    """
    is_unfinished = (directory / _JOIN_MARKER_FILE).exists()
    credentials = NodeCredentials.read(directory)
    if invitation_file and (is_unfinished or not (credentials and credentials.site)):
        try:
            invitation = read_bounded_file(invitation_file).decode("utf-8-sig", errors="replace")
        except InvalidInputError as error:
            raise InvalidInputError(
                f"the node in {directory} has not joined, and needs its invitation: {error}"
            ) from None
        return join_hub(directory, invitation, steward)
    if is_unfinished:
        raise WardstarError("joining was interrupted; run `wardstar node join` again, with the same invitation")
    return Node(directory)


def link_config(directory: Path, config_path: Path) -> None:
    """Symlink the node's node.yaml to `config_path`, so that the node and the steward's commands read the same file.

    Raise InvalidInputError if `config_path` is invalid, or if a regular node.yaml with other content exists.
    """
    load_document(NodeConfig, config_path)
    create_private_directory(directory)
    path = directory / CONFIG_FILE
    with lock_directory(directory):
        if path.exists() and not path.is_symlink() and path.read_bytes() != config_path.read_bytes():
            raise InvalidInputError(f"{path} differs from {config_path}; move it away, or leave --config out")
        # Do not resolve the target: Kubernetes updates a mounted file by swapping a symlink in its path.
        if (target := config_path.absolute()).parent.resolve() / target.name != directory.resolve() / CONFIG_FILE:
            path.unlink(missing_ok=True)
            path.symlink_to(target)


def renew_credentials(node: Node, steward: str) -> None:
    """Replace the node's token and identity key. The old key signs the new one, so that peers accept it.

    Raise WardstarError if an analysis is ready, because it uses the current key.
    """
    with lock_directory(node.directory):
        if running := node.request_repository.list_in_state("ready"):
            raise WardstarError(f"analysis {running[0].id} uses the current key; let it end, or reject it")
        token = secrets.token_hex(24)
        token_message = encode_message(TokenRegistration(hash_token(token)))
        with node.connect() as hub:
            hub.put("/v1/node/token", content=token_message)
        old_credentials = node.credentials
        node.credentials = structs.replace(
            old_credentials,
            access=replace(old_credentials.access, token=token),
            identity=old_credentials.identity.rotate_key(),
        )
        node.credentials.write(node.directory)
        node.audit.append_audit_entry(
            steward,
            AuditAction.KEYS_RENEWED,
            old_credentials.site,
            fingerprint=compute_fingerprint(node.credentials.identity.public_key),
        )
        with node.connect() as hub:
            hub.put("/v1/node/token", content=token_message)
