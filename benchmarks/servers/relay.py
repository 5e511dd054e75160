"""The floor: copies bytes between a client and Claude, and understands none of them."""

import asyncio
import os
import sys
from urllib.parse import urlsplit

import uvloop

CLAUDE = urlsplit(os.environ["ANTHROPIC_BASE_URL"])


class Pipe(asyncio.Protocol):
    def __init__(self, other: asyncio.Transport) -> None:
        self.other = other

    def data_received(self, data: bytes) -> None:
        self.other.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.other.close()


class Client(Pipe):
    def __init__(self) -> None:
        self.early: list[bytes] | None = []

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.joining = asyncio.create_task(self.join(transport))

    async def join(self, transport: asyncio.Transport) -> None:
        self.other, _ = await asyncio.get_running_loop().create_connection(
            lambda: Pipe(transport), CLAUDE.hostname, CLAUDE.port
        )
        self.other.writelines(self.early)
        self.early = None

    def data_received(self, data: bytes) -> None:
        if self.early is None:
            self.other.write(data)
        else:
            self.early.append(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.joining.add_done_callback(lambda _: self.other.close())


async def main() -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(Client, "127.0.0.1", int(sys.argv[1]), backlog=2048)
    await server.serve_forever()


uvloop.run(main())
