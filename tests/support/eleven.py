"""A store that has only the eleven methods, and that processes can share."""

import sqlite3
import time
from contextlib import closing

from chat_state.exceptions import StoreUnavailable
from chat_state.stores import StateStore
from chat_state.stores.arguments import check_key, optional_seconds, seconds
from chat_state.stores.codec import decode, encode
from chat_state.stores.ids import digest

PUT = """INSERT INTO item VALUES (:id, :text, :now + :ttl)
ON CONFLICT DO UPDATE SET text = :text, expires = :now + :ttl"""
LIVE = "id = :id AND (expires IS NULL OR expires > :now)"


class FileStore(StateStore):
    def __init__(self, path, **options):
        super().__init__(**options)
        self.path = path
        with closing(sqlite3.connect(path)) as db:
            db.execute("CREATE TABLE IF NOT EXISTS item (id PRIMARY KEY, text, expires)")

    def run(self, sql, kind, key, text=None, ttl=None):
        id_ = digest(self.key_prefix, kind, check_key(key))
        try:
            with closing(sqlite3.connect(self.path, timeout=30)) as db, db:
                db.execute(
                    "PRAGMA synchronous = OFF"
                )  # Only processes crash here, not the machine.
                cursor = db.execute(sql, {"id": id_, "text": text, "ttl": ttl, "now": time.time()})
                return cursor.fetchone() or cursor.rowcount > 0
        except sqlite3.OperationalError as error:
            raise StoreUnavailable(str(error)) from error

    def subscribe(self, thread_id):
        self.run(PUT, "subscription", thread_id)

    def unsubscribe(self, thread_id):
        self.run("DELETE FROM item WHERE id = :id", "subscription", thread_id)

    def is_subscribed(self, thread_id):
        return bool(self.run(f"SELECT 1 FROM item WHERE {LIVE}", "subscription", thread_id))

    def acquire_lock(self, key, *, owner, ttl):
        return self.run(f"{PUT} WHERE expires <= :now", "lock", key, encode(owner), seconds(ttl))

    def release_lock(self, key, *, owner):
        return self.run(
            f"DELETE FROM item WHERE {LIVE} AND text = :text", "lock", key, encode(owner)
        )

    def force_lock(self, key, *, owner, ttl):
        return self.run(PUT, "lock", key, encode(owner), seconds(ttl))

    def extend_lock(self, key, *, owner, ttl):
        sql = f"UPDATE item SET expires = :now + :ttl WHERE {LIVE} AND text = :text"
        return self.run(sql, "lock", key, encode(owner), seconds(ttl))

    def get(self, key, default=None):
        row = self.run(f"SELECT text FROM item WHERE {LIVE}", "value", key)
        return decode(row[0]) if row else default

    def set(self, key, value, ttl=None):
        self.run(PUT, "value", key, encode(value), optional_seconds(ttl))
        return value

    def delete(self, key):
        self.run("DELETE FROM item WHERE id = :id", "value", key)

    def set_if_absent(self, key, value, ttl=None):
        sql = f"{PUT} WHERE expires <= :now"
        return self.run(sql, "value", key, encode(value), optional_seconds(ttl))

    def dump(self):
        with closing(sqlite3.connect(self.path)) as db:
            return db.execute("SELECT text FROM item").fetchall()
