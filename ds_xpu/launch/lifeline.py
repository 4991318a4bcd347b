"""A connection between the launchers of a job's nodes, over which each says how its part ended.

Nothing is sent while the job runs, so no slowness can pass for a death: it is the other node's
kernel that closes the connection of a dead launcher, and that answers TCP's keepalive probes.
"""

import asyncio
import json
import logging
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

# A node that answers no probe is lost after 10 + 4 x 5 seconds.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPCNT: 4, socket.TCP_KEEPINTVL: 5}
_RETRY_SECONDS = 0.5

logger = logging.getLogger("ds_xpu")


@dataclass(frozen=True)
class Node:
    number: int
    count: int
    ranks: str  # in words, for the others to say who is lost
    master_addr: str
    master_port: int

    @property
    def port(self) -> int:
        """Node 0's. Not master_port + 1, which is where people put their next job."""
        return 10_000 + (self.master_port + 5_000) % 10_000


class Lifeline:
    """Node 0 listens and passes news on. `on_loss` gets the cause, in this object's thread."""

    def __init__(self, node: Node, on_loss: Callable[[str], None]) -> None:
        self._node, self._on_loss = node, on_loss
        self._loop = asyncio.new_event_loop()
        self._ending: asyncio.Future[str | None] = self._loop.create_future()
        self._met = self._parted = 0
        work = self._join() if node.number else self._listen()
        self._thread = threading.Thread(
            target=self._loop.run_until_complete, args=[work], daemon=True
        )
        self._thread.start()

    def tell(self, loss: str | None) -> None:
        """How the job ended here: None if well. Only the first call counts."""

        def settle() -> None:
            if not self._ending.done():
                self._ending.set_result(loss)

        self._loop.call_soon_threadsafe(settle)

    def wait(self, seconds: float) -> None:
        """Until the others have heard. One that starts late must still learn of a loss."""
        self._thread.join(seconds)

    @property
    def _ended_well(self) -> bool:
        return self._ending.done() and self._ending.result() is None

    async def _listen(self) -> None:
        # A host's own name may stand for loopback there, so only a loopback number is taken as is.
        address = self._node.master_addr if self._node.master_addr.startswith("127.") else None
        try:
            server = await asyncio.start_server(self._talk, address, self._node.port)
        except OSError as error:
            logger.warning(
                f"ds_xpu: a dead rank will not end the other nodes, as port {self._node.port} is "
                f"not free ({error.strerror}). Choose another master port."
            )
            return
        await self._ending
        while self._parted < (self._met if self._ended_well else self._node.count - 1):
            await asyncio.sleep(0.02)
        server.close()

    async def _join(self) -> None:
        while not self._ended_well:
            try:
                streams = await asyncio.open_connection(self._node.master_addr, self._node.port)
            except OSError:
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                return await self._talk(*streams)

    async def _talk(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)

        job = [self._node.master_port, self._node.count]
        await _send(writer, {"job": job, "ranks": self._node.ranks})
        hello = await _receive(reader)
        if hello.get("job") == job:  # anything else is a stranger, whose leaving means nothing
            self._met += 1
            news = asyncio.ensure_future(_receive(reader))
            either: list[asyncio.Future] = [news, self._ending]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if news.cancel():
                await _send(writer, {"loss": self._ending.result()})
            else:
                silence = f"{hello['ranks']} lost: that node or its launcher has stopped"
                if loss := news.result().get("loss", silence):
                    self._on_loss(loss)
            self._parted += 1
        writer.close()


async def _send(writer: asyncio.StreamWriter, message: dict[str, object]) -> None:
    with suppress(OSError):
        writer.write(f"{json.dumps(message)}\n".encode())
        await writer.drain()


async def _receive(reader: asyncio.StreamReader) -> dict:
    """Empty if the connection ended, or if what came is no message."""
    try:
        message = json.loads(await reader.readline())
    except (OSError, ValueError):
        return {}
    return message if isinstance(message, dict) else {}
