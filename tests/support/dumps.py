"""Reads a store behind its back."""

import sqlite3
import time
from contextlib import closing

from django.apps import apps
from django.db import connections


def everything(backend, store):
    """Every row, or every key with its value, as one text."""

    def tables():
        with connections[store.using].cursor() as cursor:
            for model in apps.get_app_config("chat_state").get_models():
                cursor.execute(f"SELECT * FROM {model._meta.db_table}")
                yield cursor.fetchall()

    def keys():
        send = store._client.send
        read = {b"string": ["GET"], b"hash": ["HGETALL"], b"set": ["SMEMBERS"]}
        read |= {b"list": ["LRANGE", 0, -1], b"zset": ["ZRANGE", 0, -1], b"none": ["TYPE"]}
        for key in send("KEYS", f"{store.key_prefix}:*"):
            command, *rest = read[send("TYPE", key)]
            yield key, send(command, key, *rest)

    def file():
        with closing(sqlite3.connect(store.path)) as db:
            live = (
                "SELECT * FROM item WHERE expires IS NULL OR expires > ?"  # It removes no others.
            )
            return db.execute(live, [time.time()]).fetchall()

    read = {"redis": keys, "eleven": file, "memory": lambda: [store._values]}
    return repr([*read.get(backend, tables)()])
