"""A process between us and one of our own servers, on loopback, which can mistreat the traffic."""

import asyncio
import random
import socket
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit
from uuid import uuid4

from django.conf import settings
from django.db import connections
from django.test import override_settings

from chat_state import stores
from chat_state.stores.database.side_connections import side_connections
from tests.support import backends
from tests.support.processes import FORK, Child


class Proxy:
    """Any process that was forked from ours can work its controls."""

    def __init__(self, backend, key_prefix):
        self._backend, self._key_prefix, self._stack = backend, key_prefix, ExitStack()
        self._target = urlsplit(backends.urls[backend])
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port = self._listener.getsockname()[1]
        # Each thread keeps its own connection for an alias, so no alias can be used again.
        self.alias = f"far{uuid4().hex}"
        self.loss, self.delay = FORK.RawValue("d"), FORK.RawValue("d")
        """The share of replies that end their connection instead, and each one's seconds."""
        self.request_loss = FORK.RawValue("d")
        """The share of requests of which only the start arrives before their connection ends."""
        self.lost, self.opened, self.open = (FORK.RawValue("q") for _ in range(3))
        self._silent_up_to, self._cut_up_to = FORK.RawValue("q"), FORK.RawValue("q")

    def silence(self, *, also_new=False):
        """The connections stay open, and carry nothing more."""
        self._silent_up_to.value = 2**60 if also_new else self.opened.value

    def cut(self):
        """Close every connection that is open now."""
        self._cut_up_to.value = self.opened.value

    def __enter__(self):
        child = Child(lambda: asyncio.run(self._serve()))
        self._listener.close()
        self._stack.callback(child.process.join)
        self._stack.callback(child.process.kill)
        if self._backend == "redis":
            cache = backends.redis_cache(f"redis://127.0.0.1:{self.port}{self._target.path}")
            self._stack.enter_context(
                override_settings(CACHES=settings.CACHES | {self.alias: cache})
            )
        else:
            own = {"HOST": "127.0.0.1", "PORT": self.port}
            connections.settings[self.alias] = connections.settings[self._backend] | own
            self._stack.callback(connections.settings.pop, self.alias)
            self._stack.callback(
                lambda: (connections[self.alias].close(), connections.__delitem__(self.alias))
            )
            self._stack.callback(side_connections.close_idle)
        self.store = self.make_store()
        return self

    def __exit__(self, *details):
        self._stack.close()

    def make_store(self, **options):
        if self._backend == "redis":
            return stores.RedisStore(cache_alias=self.alias, key_prefix=self._key_prefix, **options)
        return stores.DatabaseStore(using=self.alias, key_prefix=self._key_prefix, **options)

    async def _serve(self):
        self._rng, self._writers = random.Random(1), {}
        await asyncio.start_server(self._connect, sock=self._listener)
        while True:
            await asyncio.sleep(0.005)
            for number, writers in list(self._writers.items()):
                for writer in writers if number <= self._cut_up_to.value else ():
                    writer.transport.abort()

    async def _connect(self, from_client, to_client):
        self.opened.value = number = self.opened.value + 1
        self.open.value += 1
        self._writers[number] = writers = [to_client]
        with suppress(OSError):
            from_server, to_server = await asyncio.open_connection(
                self._target.hostname, self._target.port
            )
            writers.append(to_server)
            up = asyncio.create_task(self._carry(number, from_client, to_server, is_reply=False))
            down = asyncio.create_task(self._carry(number, from_server, to_client, is_reply=True))
            await asyncio.wait([up, down], return_when=asyncio.FIRST_COMPLETED)
        for writer in self._writers.pop(number):
            writer.close()
        self.open.value -= 1

    async def _carry(self, number, reader, writer, *, is_reply):
        with suppress(OSError):
            while data := await reader.read(2**20):
                if is_reply and self._rng.random() < self.loss.value:
                    self.lost.value += 1
                    return
                share = 0 if is_reply else self.request_loss.value
                if share and self._rng.random() < share:
                    self.lost.value += 1
                    writer.write(data[: self._rng.randrange(len(data))])
                    return
                if is_reply and self.delay.value:
                    await asyncio.sleep(self.delay.value)
                if number > self._silent_up_to.value:
                    writer.write(data)
