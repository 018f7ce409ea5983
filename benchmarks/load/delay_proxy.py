"""A TCP proxy on loopback that adds latency in both directions: delay_proxy.py PORT UPSTREAM_PORT DELAY_SECONDS."""

import asyncio
import sys
import time
from contextlib import closing, suppress

PORT, UPSTREAM_PORT, DELAY_SECONDS = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])


async def forward_with_delay(reader, writer):
    """Copy `reader` to `writer`, delaying each chunk by `DELAY_SECONDS`."""
    queue = asyncio.Queue()

    async def enqueue_chunks():
        with suppress(OSError):
            while chunk := await reader.read(1 << 16):
                queue.put_nowait((time.monotonic() + DELAY_SECONDS, chunk))
        queue.put_nowait(None)

    read_task = asyncio.create_task(enqueue_chunks())
    with closing(writer):
        while item := await queue.get():
            await asyncio.sleep(item[0] - time.monotonic())
            writer.write(item[1])
    await read_task


async def handle_connection(reader, writer):
    """Proxy one client connection to the upstream port."""
    await asyncio.sleep(2 * DELAY_SECONDS)  # The round trip of the TCP handshake.
    with closing(writer), suppress(OSError):
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", UPSTREAM_PORT)
        await asyncio.gather(forward_with_delay(reader, upstream_writer), forward_with_delay(upstream_reader, writer))


async def main():
    await (await asyncio.start_server(handle_connection, "127.0.0.1", PORT)).serve_forever()


asyncio.run(main())
