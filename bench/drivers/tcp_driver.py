"""Times a plain TCP stream between two hosts, in both directions at once.

Usage: run_driver.py tcp_driver listen|connect ADDRESS BYTES
The side that listens prints one JSON object.
"""

import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

PORT = 29400
TIMEOUT_S = 20
WARM_UP_EXCHANGES = 2
EXCHANGES = 5


def accept(address: str) -> socket.socket:
    with socket.create_server((address, PORT)) as listener:
        listener.settimeout(TIMEOUT_S)
        return listener.accept()[0]


def connect(address: str) -> socket.socket:
    deadline = time.monotonic() + TIMEOUT_S
    while True:
        try:
            return socket.create_connection((address, PORT))
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def receive(stream: socket.socket, buffer: bytearray) -> None:
    if stream.recv_into(buffer, len(buffer), socket.MSG_WAITALL) != len(buffer):
        raise ConnectionError("the other side has gone")


def barrier(stream: socket.socket) -> None:
    stream.sendall(b"!")
    receive(stream, bytearray(1))


def median_us(stream: socket.socket, size: int) -> float:
    data, buffer = b"\1" * size, bytearray(size)
    times = []
    with ThreadPoolExecutor(1) as sender:
        for _ in range(WARM_UP_EXCHANGES + EXCHANGES):
            barrier(stream)
            start = time.perf_counter()
            sent = sender.submit(stream.sendall, data)
            receive(stream, buffer)
            sent.result()
            # The slower direction counts, as the slowest rank does in a collective.
            barrier(stream)
            times.append(time.perf_counter() - start)
    return median(times[WARM_UP_EXCHANGES:]) * 1e6


def main(side: str, address: str, size: str) -> None:
    with {"listen": accept, "connect": connect}[side](address) as stream:
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        us = median_us(stream, int(size))
    if side == "listen":
        print(json.dumps({"median_us": us}))


if __name__ == "__main__":
    main(*sys.argv[1:])
