import socket

from fedprompt.common.wire.kits import LOOPBACK


def free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])
