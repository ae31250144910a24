"""Closing a websocket's connection safely."""

import socket
import threading
from contextlib import suppress
from typing import Any


class UpgradedStream:
    """httpx2 closes the socket while its thread still waits in a read.

    The descriptor's number then passes to the next connection or file, and OpenSSL reads from that.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._reading, self._writing = threading.Lock(), threading.Lock()

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        with self._reading:
            return bytes(self._stream.read(max_bytes, timeout))

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        with self._writing:
            self._stream.write(buffer, timeout)

    def close(self) -> None:
        with suppress(OSError):  # an SSLSocket's own method would drop its TLS under the reader
            socket.socket.shutdown(self._stream.get_extra_info("socket"), socket.SHUT_RDWR)
        with self._reading, self._writing:
            self._stream.close()
