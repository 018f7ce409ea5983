"""The answers that open analyses have sent, and the memories that their local steps keep between rounds."""

from dataclasses import dataclass

from wardstar_node.store.blobs import BlobReference, get_blob_file_name
from wardstar_node.store.database import Database


@dataclass(frozen=True)
class AnswerRecord:
    """The answer to one attempt of a round."""

    round: int
    attempt: int
    request_digest: bytes
    answer: BlobReference
    broadcast: BlobReference | None
    """The round's broadcast, which is stored only for a script."""


class AnswerRepository:
    """Queries of the `answers` and `memories` tables. Writes join the caller's transaction."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get_answer(self, analysis_id: str, round: int, attempt: int) -> AnswerRecord | None:
        """Return the answer to `attempt` of `round`, or None if it is not stored."""
        query = """
            SELECT round, attempt, request, answer, broadcast FROM answers
            WHERE analysis = ? AND round = ? AND attempt = ?
        """
        row = self._database.execute(query, analysis_id, round, attempt).fetchone()
        return AnswerRecord(*row) if row else None

    def get_latest_attempt(self, analysis_id: str) -> tuple[int, int] | None:
        """Return the round and attempt of the latest answer, or None if the analysis has no answer."""
        query = "SELECT round, attempt FROM answers WHERE analysis = ? ORDER BY round DESC, attempt DESC LIMIT 1"
        row = self._database.execute(query, analysis_id).fetchone()
        return (row["round"], row["attempt"]) if row else None

    def get_answer_file_name(self, analysis_id: str) -> str | None:
        """Return the name of the file that holds the analysis's only answer, or None if no file does."""
        reference = self._database.fetch_value("SELECT answer FROM answers WHERE analysis = ?", analysis_id)
        return get_blob_file_name(reference) if isinstance(reference, str) else None

    def list_broadcasts(self, analysis_id: str) -> list[BlobReference]:
        """Return the broadcast of each round that a script has answered, in order."""
        query = "SELECT broadcast FROM answers WHERE analysis = ? ORDER BY round"
        return [reference for (reference,) in self._database.execute(query, analysis_id)]

    def add_answer(self, analysis_id: str, record: AnswerRecord) -> None:
        """Store `record` beside the analysis's earlier answers."""
        row = analysis_id, record.round, record.attempt, record.request_digest, record.answer, record.broadcast
        self._database.execute("INSERT INTO answers VALUES (?, ?, ?, ?, ?, ?)", *row)

    def delete_answers(self, analysis_id: str) -> int:
        """Delete the analysis's answers, but not their files, and return how many there were."""
        return self._database.execute("DELETE FROM answers WHERE analysis = ?", analysis_id).rowcount

    def get_memory(self, analysis_id: str, before_round: int) -> BlobReference | None:
        """Return the last memory stored before round `before_round`, or None."""
        query = """
            SELECT content FROM memories WHERE analysis = ? AND round < ? ORDER BY round DESC, attempt DESC LIMIT 1
        """
        reference: BlobReference | None = self._database.fetch_value(query, analysis_id, before_round)
        return reference

    def add_memory(self, analysis_id: str, round: int, attempt: int, content: BlobReference) -> None:
        """Store the memory that `attempt` of `round` produced."""
        self._database.execute("INSERT INTO memories VALUES (?, ?, ?, ?)", analysis_id, round, attempt, content)

    def delete_stale_memories(self, analysis_id: str, round: int) -> list[str]:
        """Delete the memories older than those from which a retry of `round` would start. Return their file names."""
        statement = """
            DELETE FROM memories WHERE analysis = ?1
            AND round < (SELECT max(round) FROM memories WHERE analysis = ?1 AND round < ?2) RETURNING content
        """
        rows = self._database.execute(statement, analysis_id, round)
        return [get_blob_file_name(reference) for (reference,) in rows if isinstance(reference, str)]

    def delete_memories(self, analysis_id: str) -> None:
        """Delete all of the analysis's memories, but not their files."""
        self._database.execute("DELETE FROM memories WHERE analysis = ?", analysis_id)
