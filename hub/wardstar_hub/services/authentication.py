"""Token authentication for the event loop, which must not block on a remote database."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from wardstar.api.schemas import Caller
from wardstar_hub.store.accounts import AccountRepository, TokenRecord, resolve_caller

type TokenRecords = dict[str, TokenRecord | None]


class TokenAuthenticator:
    """Authenticates tokens, batching the lookups if the database is remote.

    Requests that arrive during one query share the next, so the burst of responses in a round does not queue up.
    Nothing is cached: each query starts after its requests arrived, and so sees every earlier revocation.
    """

    def __init__(self, accounts: AccountRepository, is_remote: bool) -> None:
        self._accounts = accounts
        self._executor = ThreadPoolExecutor(1, "authenticator") if is_remote else None
        self._query_lock = asyncio.Lock()
        self._pending_batch: tuple[set[str], asyncio.Task[TokenRecords]] | None = None

    @cached_property
    def _prepared_authenticator(self) -> Callable[[str], Caller]:
        return self._accounts.prepare_authenticator()

    async def authenticate_token(self, token: str) -> Caller:
        """Return the caller that holds `token`. Raise UnauthorizedError if it is unknown, revoked or expired."""
        if not self._executor:
            # On SQLite this is one indexed read that no writer blocks, which is faster inline than in a thread.
            return self._prepared_authenticator(token)
        if not self._pending_batch:
            batch: set[str] = set()
            self._pending_batch = batch, asyncio.create_task(self._query_batch(batch))
        batch, query = self._pending_batch
        batch.add(token)
        return resolve_caller((await asyncio.shield(query))[token])

    async def _query_batch(self, batch: set[str]) -> TokenRecords:
        async with self._query_lock:
            self._pending_batch = None
            return await asyncio.get_running_loop().run_in_executor(self._executor, self._accounts.find_tokens, batch)
