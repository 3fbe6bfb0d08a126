import flu_django as flu
from benchmarks.soak.app.models import Entry
from benchmarks.soak.changes import changes_in


@flu.subscribe("work", name="update counter")
def note(event: flu.Event) -> None:
    Entry.objects.bulk_create(Entry(kind="handled", **change._asdict()) for change in changes_in(event.data))
