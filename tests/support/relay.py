"""A TCP relay on loopback that fails as networks do."""

import socket
import threading
import time
from contextlib import suppress

from fedprompt.common.wire.kits import LOOPBACK


class Relay:
    def __init__(self, target_port):
        self._target, self._listener = target_port, socket.create_server((LOOPBACK, 0))
        self.port = self._listener.getsockname()[1]
        # While it is set, connections are accepted, and nothing ever passes through them.
        self.is_dark = False
        # In bytes a second, where the line is slow, and the bytes that have passed.
        self.rates, self.carried = {}, {"up": 0, "down": 0}
        self._open, self._silenced = set(), set()
        threading.Thread(target=self._accept, daemon=True).start()

    def silence(self):
        """The open connections stay open and carry nothing more. New ones work."""
        self._silenced |= self._open

    def cut(self):
        for end in self._open.copy():
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def greet(self, near):
        """Whether to connect it to the target."""
        return True

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near):
        with near, socket.socket() as far, suppress(OSError):
            if not self.greet(near):
                return
            if self.is_dark:
                while near.recv(2**16):
                    pass
                return
            far.connect((LOOPBACK, self._target))
            self._open |= {near, far}
            back = threading.Thread(target=self._pump, args=(far, near, "down"), daemon=True)
            back.start()
            self._pump(near, far, "up")
            back.join()
            self._open -= {near, far}

    def _pump(self, source, sink, way):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while chunk := source.recv(2**12 if way in self.rates else 2**16):
                if way in self.rates:
                    time.sleep(len(chunk) / self.rates[way])
                self.carried[way] += len(chunk)
                if source not in self._silenced:
                    sink.sendall(chunk)
        if source not in self._silenced:
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)
