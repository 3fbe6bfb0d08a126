"""What older versions of kombu leave undone in a folder that serves as a broker."""

import json
from typing import Any


def remove_bindings(channel: Any, exchange: str, queue: str) -> None:
    """kombu 5.5 keeps the bindings of a deleted queue, so publishers would go on filling it."""
    from kombu.transport.filesystem import LOCK_EX, lock  # On Windows, this import needs a package of its own.

    with (channel.control_folder / f"{exchange}.exchange").open("rb+") as file:
        lock(file, LOCK_EX)  # Closing the file releases it.
        kept = [binding for binding in json.load(file) if binding[-1] != queue]
        file.seek(0)
        file.write(json.dumps(kept).encode())
        file.truncate()
