"""The data dictionaries that the node last published, which are stored so that each change is audited once."""

from collections.abc import Mapping

from wardstar_node.store.audit import NODE_ACTOR, AuditAction, AuditLog
from wardstar_node.store.database import Database


class DictionaryRepository:
    """Updates of the `dictionaries` table."""

    def __init__(self, database: Database, audit: AuditLog) -> None:
        self._database = database
        self._audit = audit

    def record_published(self, texts: Mapping[str, str]) -> None:
        """Store and audit each change from the last call. `texts` holds all published dictionaries by dataset."""
        stored_texts = dict(self._database.execute("SELECT dataset, text FROM dictionaries").fetchall())
        for dataset in sorted(texts.keys() | stored_texts.keys()):
            if (text := texts.get(dataset)) != stored_texts.get(dataset):
                action = AuditAction.DICTIONARY_PUBLISHED if text else AuditAction.DICTIONARY_WITHDRAWN
                with self._database.transaction():
                    self._database.execute("INSERT OR REPLACE INTO dictionaries VALUES (?, ?)", dataset, text)
                    self._audit.append_audit_entry(NODE_ACTOR, action, dataset, text=text)
