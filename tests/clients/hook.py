"""Attaches a tcx program to an interface's ingress, as a container network would, until it is killed.

Usage: hook.py INTERFACE first|last pass|drop
"""

import ctypes
import os
import platform
import signal
import socket
import struct
import sys

SYS_BPF = {"x86_64": 321, "aarch64": 280}[platform.machine()]
PROG_LOAD, LINK_CREATE = 5, 28
SCHED_CLS, TCX_INGRESS, BEFORE = 3, 46, 1 << 3
libc = ctypes.CDLL(None, use_errno=True)


def bpf(command, attributes):
    result = libc.syscall(SYS_BPF, command, attributes, len(attributes))
    if result < 0:
        sys.exit(os.strerror(ctypes.get_errno()))
    return result


interface, place, verdict = sys.argv[1:]
result = {"pass": 0, "drop": 2}[verdict]
code = ctypes.create_string_buffer(
    struct.pack("BBhi" * 2, 0xB7, 0, 0, result, 0x95, 0, 0, 0)
)
licence = ctypes.create_string_buffer(b"MIT")
addresses = map(ctypes.addressof, (code, licence))
program = bpf(PROG_LOAD, struct.pack("IIQQ", SCHED_CLS, 2, *addresses))
flags = BEFORE if place == "first" else 0
index = socket.if_nametoindex(interface)
bpf(LINK_CREATE, struct.pack("IIII", program, index, TCX_INGRESS, flags))
print("attached", flush=True)
signal.pause()
