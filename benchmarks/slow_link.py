"""A TCP relay on loopback that stands for a distant S3: it adds 150 ms, and limits each connection to 1 MB/s."""

import asyncio
import multiprocessing
import socket
import time
from contextlib import suppress

ROUND_TRIP = 0.150
RATE = 1e6


class SlowLink:
    """It runs in a process of its own, so that it does not share a GIL with the client."""

    def __init__(self, target_port):
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        context = multiprocessing.get_context("spawn")
        self._received = context.Value("q", 0, lock=False)
        self._process = context.Process(target=_run, args=(self._listener, target_port, self._received), daemon=True)

    def __enter__(self):
        self._process.start()
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
        self._listener.close()

    @property
    def received(self):
        """The bytes that its clients have got, headers included."""
        return self._received.value


def _run(listener, target_port, received):
    def count(size):
        received.value += size

    async def connect(from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", target_port)
        await asyncio.gather(_relay(from_client, to_server, lambda _: None), _relay(from_server, to_client, count))

    async def serve():
        await (await asyncio.start_server(connect, sock=listener)).serve_forever()

    asyncio.run(serve())


async def _relay(source, target, count):
    in_flight = asyncio.Queue()

    async def deliver():
        while item := await in_flight.get():
            await asyncio.sleep(item[0] - time.monotonic())
            target.write(item[1])
            count(len(item[1]))
            await target.drain()

    delivering, free_at = asyncio.create_task(deliver()), 0.0
    with suppress(OSError):
        while data := await source.read(32 << 10):
            free_at = max(free_at, time.monotonic()) + len(data) / RATE
            in_flight.put_nowait((free_at + ROUND_TRIP / 2, data))
            await asyncio.sleep(free_at - time.monotonic() - 0.05)  # a little early, so that a late timer costs no rate
    in_flight.put_nowait(None)
    with suppress(OSError):
        await delivering
    target.close()
