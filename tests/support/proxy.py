"""A TCP proxy on loopback that can cut, refuse and hang its links."""

import contextlib
import selectors
import socket
import threading
from urllib.parse import urlsplit


class Proxy:
    def __init__(self, target_url, tls_context=None):
        target = urlsplit(target_url)
        self._target = (target.hostname, target.port)
        self._tls_context = tls_context
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = set()
        self._flowing = threading.Event()
        self._flowing.set()
        self._refusing = False
        self._gate = None
        self.accepted = 0
        # Whether something has been sent since it began to hang.
        self.holding = False
        self.port = self._listener.getsockname()[1]
        self.url = target_url.replace(f"{target.hostname}:{target.port}", f"127.0.0.1:{self.port}")
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Close the open links. New ones work."""
        for link in list(self._sockets):
            _hang_up(link)

    def refuse(self):
        self._refusing = True
        self.cut()

    def hang(self):
        """Keep the links open, and pass nothing on."""
        self._flowing.clear()

    def delay_logins(self, gate):
        """Have the links that open from now on wait for this event."""
        self._gate = gate

    def heal(self):
        self._refusing = False
        self._flowing.set()

    def close(self):
        self.refuse()
        self._flowing.set()
        _hang_up(self._listener)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client, self._gate], daemon=True).start()
                self.accepted += 1

    def _serve(self, client, gate):
        if gate:
            gate.wait()
        with contextlib.suppress(OSError), client, socket.create_connection(self._target) as server:
            if self._tls_context:
                client = self._tls_context.wrap_socket(client, server_side=True)
            links = {client: server, server: client}
            self._sockets.update(links)
            try:
                self._pump(links)
            finally:
                self._sockets.difference_update(links)
                client.close()

    def _pump(self, links):
        with selectors.DefaultSelector() as selector:
            for link in links:
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                selector.register(link, selectors.EVENT_READ)
            while not self._refusing:
                for ready, _ in selector.select():
                    self.holding = not self._flowing.is_set()
                    self._flowing.wait()
                    if self._refusing or not (data := ready.fileobj.recv(1 << 16)):
                        return
                    links[ready.fileobj].sendall(data)


def _hang_up(link):
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)
