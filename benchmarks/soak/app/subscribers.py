import flu_django as flu
from benchmarks.soak.app.models import Entry


@flu.subscribe("work", name="update counter")
def note(event: flu.Event) -> None:
    Entry.objects.create(
        kind="handled", counter=event.entity_id, version=event.after("version"), stamp=event.after("stamp")
    )
