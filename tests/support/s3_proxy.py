"""An HTTP proxy for one loopback port, which delays requests and makes some of them fail."""

import asyncio
import random
import re
import threading
import time
from collections import Counter
from contextlib import suppress

# An error status; a dropped connection; a truncated response; a lost response.
FAULTS = ("500", "503", "drop", "cut", "lose")
_CONTENT_LENGTH_PATTERN = re.compile(rb"(?im)^content-length: *(\d+)")


class FaultInjectionProxy:
    """Set `delay` (seconds), `failure_rate` (a fraction of requests) or `choose_fault` at any time.

    `choose_fault` takes a request's first line and returns one of ``FAULTS``, a status or None.
    """

    def __init__(self, target_port, seed=0):
        self.target_port, self._random = target_port, random.Random(seed)
        self.reset()
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=512, limit=1 << 20)
        )
        self.port = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def reset(self):
        self.delay, self.failure_rate, self.choose_fault = 0.0, 0.0, self._choose_random_fault
        self.requests, self.fault_counts = [], Counter()
        self.peak_concurrency = self._concurrency = 0

    def get_cpu_seconds(self):
        return time.clock_gettime(time.pthread_getcpuclockid(self._thread.ident))

    def _choose_random_fault(self, request):
        return self._random.choice(FAULTS) if self._random.random() < self.failure_rate else None

    async def _serve(self, reader, writer):
        upstream = await asyncio.open_connection("127.0.0.1", self.target_port, limit=1 << 20)
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
                while await self._exchange(reader, writer, *upstream):
                    pass
        finally:
            writer.close()
            upstream[1].close()

    async def _exchange(self, reader, writer, upstream_reader, upstream_writer):
        """Forward one request and its response. Return whether the connection stays open."""
        head = await reader.readuntil(b"\r\n\r\n")
        if b"100-continue" in head:
            writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            head = re.sub(rb"(?im)^expect:.*\n", b"", head)
        body = await _read_body(reader, head)
        line = head.partition(b"\r\n")[0].decode()
        self.requests.append(line)
        self._concurrency += 1
        self.peak_concurrency = max(self.peak_concurrency, self._concurrency)
        await asyncio.sleep(self.delay)
        self._concurrency -= 1
        if fault := self.choose_fault(line):
            self.fault_counts[fault] += 1
            if fault.isdecimal():
                writer.write(f"HTTP/1.1 {fault} Injected\r\nContent-Length: 0\r\n\r\n".encode())
                return True
        if fault == "drop":
            return False
        upstream_writer.write(head + body)
        response_head = await upstream_reader.readuntil(b"\r\n\r\n")
        body = b"" if line.startswith("HEAD") else await _read_body(upstream_reader, response_head)
        if fault == "cut" and body:
            writer.write(response_head + body[: len(body) // 2])
        elif not fault:
            writer.write(response_head + body)
        return not fault

    def close(self):
        async def stop():
            self._server.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _read_body(reader, head):
    if length := _CONTENT_LENGTH_PATTERN.search(head):
        return await reader.readexactly(int(length[1]))
    body = bytearray()
    while b"transfer-encoding: chunked" in head.lower():
        body += (line := await reader.readline())
        if not (size := int(line.partition(b";")[0] or b"0", 16)):
            while (line := await reader.readline()).strip():
                body += line
            return bytes(body + line)
        body += await reader.readexactly(size + 2)
    return bytes(body)
