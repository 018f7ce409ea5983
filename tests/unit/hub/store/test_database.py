from contextlib import closing

from sqlalchemy import bindparam, select

from wardstar_hub.store.database import SqliteDatabase
from wardstar_hub.store.schema import tokens


def test_a_prepared_lookup_matches_sqlalchemy_after_each_commit(tmp_path):
    query = select(tokens).where(tokens.c.hash == bindparam("hash"))
    with closing(SqliteDatabase(tmp_path)) as database:
        find_row = database.prepare_lookup(query)
        assert find_row("abc") is None
        for statement in (
            tokens.insert().values(hash="abc", name="berlin", role="node", expires=1.5),
            tokens.update().values(revoked=True),
        ):
            with database.write() as connection:
                connection.execute(statement)
                expected = connection.execute(query, {"hash": "abc"}).one()
            assert find_row("abc") == tuple(expected)
