#!/usr/bin/python3 -IS
"""Stands in for the new program in an upgrade, and puts the test between the two processes."""

import os
import socket
import sys

VARIABLE = "RINGBOLT_UPGRADE_FD"


def main() -> None:
    old = int(os.environ[VARIABLE])
    tap = socket.socket(socket.AF_UNIX)
    tap.connect("tap")
    socket.send_fds(tap, [b"x"], [old])
    os.close(old)
    tap.set_inheritable(True)
    os.environ[VARIABLE] = str(tap.fileno())
    os.execv("./real", ["./real", *sys.argv[1:]])


main()
