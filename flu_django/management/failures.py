"""`retry` and `purge`, which `flu abandoned` and `flu parked` share."""

import shlex
from typing import Any

from django.core.management.base import CommandError

from flu_django.db.tables import own_rows
from flu_django.events.printing import printable
from flu_django.exceptions import OutageError
from flu_django.management.selection import SelectionCommand
from flu_django.models.deferred import DeferredEvent
from flu_django.models.failures import AbandonedEvent, FailedEvent, ParkedEvent
from flu_django.models.history import RecordedEvent
from flu_django.operations import failures, retrying
from flu_django.operations.failures import Rows
from flu_django.operations.readable import counted

_ERASING: dict[type[FailedEvent | RecordedEvent], str] = {
    AbandonedEvent: "flu abandoned purge --key {0}",
    ParkedEvent: "flu parked purge --key {0}",
    DeferredEvent: "flu deferred park --key {0}, and then flu parked purge --key {0}",
    RecordedEvent: "flu forget {0}",
}


class FailuresCommand(SelectionCommand):
    actions = {"retry": "Send them again, oldest first.", "purge": "Delete them for good."}

    def act(self, action: str, rows: Rows, options: dict[str, Any]) -> None:
        if action == "retry":
            self._retry(rows)
        else:
            self.stdout.write(f"Purged {self.counted(sum(failures.purge(rows)))}.")
            self._mention_other_tables(options["key"])

    def _retry(self, rows: Rows) -> None:
        sent = kept = 0
        try:
            for batch in retrying.retry(rows):
                for row, error in batch:
                    sent, kept = sent + (error is None), kept + (error is not None)
                    if error:
                        self.stderr.write(printable(f"{row.reference}: {error}"))
        except OutageError as outage:
            raise CommandError(printable(f"{outage} The rest are kept; retry once the broker is back.")) from None
        finally:
            where = " through the outbox" if self.model is AbandonedEvent else ""
            self.stdout.write(f"Retried {self.counted(sent)}{where}.")
            if sent and self.model is ParkedEvent:
                self.stdout.write(retrying.what_follows(self.model))
        if kept:
            raise CommandError(f"Kept {self.counted(kept)} that could not be sent.")

    def _mention_other_tables(self, key: str | None) -> None:
        """An erasure is complete only once every table is clear of the key."""
        for other, command in _ERASING.items():
            if key and other is not self.model and (count := own_rows(other).filter(failures.with_key(key)).count()):
                self.stdout.write(
                    f"This key still has {counted(count, str(other._meta.verbose_name))}. "
                    f"To erase those too: {command.format(printable(shlex.quote(key)))}"
                )
