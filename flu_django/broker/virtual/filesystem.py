"""A folder as a broker: kombu's transport, mended. Import it only for use, since on Windows it needs pywin32."""

import json
import time
import uuid
from pathlib import Path
from typing import Any

from kombu.transport import filesystem
from kombu.utils.json import dumps


class Channel(filesystem.Channel):  # type: ignore[misc]
    def _put(self, queue: str, payload: object, **kwargs: Any) -> None:
        """kombu writes under the final name, so a reader can take the file while it is empty, and the event is lost."""
        draft = Path(self.data_folder_out, f"{round(time.monotonic() * 1000)}_{uuid.uuid4()}.draft")
        draft.write_bytes(dumps(payload).encode())
        draft.rename(draft.with_name(f"{draft.stem}.{queue}.msg"))
        time.sleep(0.001)  # Files are read in the order of the millisecond in their names.

    def queue_delete(self, queue: str, *args: Any, **kwargs: Any) -> None:
        """kombu 5.5 keeps the bindings of a deleted queue, so publishers would go on filling it."""
        for exchange in self.control_folder.glob("*.exchange"):
            with exchange.open("rb+") as file:
                filesystem.lock(file, filesystem.LOCK_EX)  # Closing the file releases it.
                kept = [binding for binding in json.load(file) if binding[-1] != queue]
                file.seek(0)
                file.write(json.dumps(kept).encode())
                file.truncate()
        super().queue_delete(queue, *args, **kwargs)


class Transport(filesystem.Transport):  # type: ignore[misc]
    Channel = Channel
