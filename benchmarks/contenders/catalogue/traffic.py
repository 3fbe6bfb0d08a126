"""A proxy on loopback that counts every byte to and from the broker."""

import contextlib
import socket
import threading
from urllib.parse import urlsplit

from benchmarks.servers import BROKER_URL


class Traffic:
    def __init__(self) -> None:
        self._broker = urlsplit(BROKER_URL)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._lock, self.bytes = threading.Lock(), 0
        login, at, _ = self._broker.netloc.rpartition("@")
        self.url = self._broker._replace(netloc=f"{login}{at}127.0.0.1:{self._listener.getsockname()[1]}").geturl()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, socket.create_connection((self._broker.hostname, self._broker.port or 5672)) as broker:
            for link in (client, broker):
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            (back := threading.Thread(target=self._pump, args=[broker, client], daemon=True)).start()
            self._pump(client, broker)
            back.join()

    def _pump(self, source: socket.socket, target: socket.socket) -> None:
        buffer = memoryview(bytearray(1 << 20))
        with contextlib.suppress(OSError):
            while size := source.recv_into(buffer):
                with self._lock:
                    self.bytes += size
                target.sendall(buffer[:size])
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
