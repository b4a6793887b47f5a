#!/usr/bin/env python3
"""A network stack of one page: answers UDP over IPv4 with what it was sent.

Usage: udp_echo.py INTERFACE PORT
"""

import json
import os
import select
import socket
import sys


def ask(control: socket.socket, **request: object) -> list[int]:
    """Sends a request, and returns the descriptors that come with its reply."""
    control.send(json.dumps({"version": 1, **request}).encode())
    text, descriptors, _, _ = socket.recv_fds(control, 65536, 1)
    reply = json.loads(text)
    if reply["reply"] == "refused":
        sys.exit(f"usnetd refused: {reply['message']}")
    return list(descriptors)


def swap(frame: bytearray, start: int, size: int) -> None:
    """Exchanges two neighbouring fields, which changes no checksum."""
    middle, end = start + size, start + 2 * size
    frame[start:end] = frame[middle:end] + frame[start:middle]


def main(interface: str, port: int) -> None:
    control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    control.connect(os.environ.get("USNETD_SOCKET", "/run/usnetd/control"))
    [descriptor] = ask(
        control, request="attach", interface=interface, channels=["socket"]
    )
    channel = socket.socket(fileno=descriptor)
    ask(control, request="claim", protocol="udp", address="0.0.0.0", port=port)
    print("listening", flush=True)

    # The control socket has nothing more to say until the daemon ends.
    while control not in select.select([control, channel], [], [])[0]:
        frame = bytearray(channel.recv(65536))
        # Beside our port we get only ARP and neighbour discovery.
        if frame[12:14] == b"\x08\x00":
            swap(frame, 0, 6)  # Ethernet addresses
            swap(frame, 26, 4)  # IP addresses
            swap(frame, 34, 2)  # ports
            channel.send(frame)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], int(sys.argv[2]))
