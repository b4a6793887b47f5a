"""Has messages of several sizes echoed by the WebSocket at the URL in the argument."""

import asyncio
import os
import sys

import websockets


async def main():
    async with websockets.connect(sys.argv[1], max_size=None) as socket:
        for message in ["text", b"", os.urandom(3_000_000)]:
            await socket.send(message)
            assert await socket.recv() == message
        await (await socket.ping())
    print("echoed, and closed with", socket.close_code)


asyncio.run(main())
