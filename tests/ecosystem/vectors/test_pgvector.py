import numpy as np
import pytest
from pgvector.psycopg import register_vector

from tests.ecosystem.vectors.models import Passage

# Exact in a float of 32 bits.
OLD, NEW = [1.0, 2.5, -3.0], [1.0, 2.5, 0.25]
# An event shows what the field stores, whichever type the driver gives.
OLD_SHOWN, NEW_SHOWN = "[1.0,2.5,-3.0]", "[1.0,2.5,0.25]"


@pytest.fixture(params=["numpy", "text"])
def passage(request, database, events):
    """The driver gives its vector as a numpy array once `register_vector` has been called, and else as text."""
    database.ensure_connection()
    if request.param == "numpy":
        register_vector(database.connection)
    passage = Passage.objects.create(embedding=np.array(OLD))
    with database.cursor() as cursor:
        cursor.execute("SELECT embedding FROM vectors_passage")
        assert isinstance(cursor.fetchone()[0], np.ndarray if request.param == "numpy" else str)
    return Passage.objects.get(pk=passage.pk)


def test_create_and_export_show_the_stored_text(passage, events, flu_command, schema):
    flu_command("export", "vectors.Passage")
    shown = [(event.status, event.after("embedding")) for event in events.take()]
    assert shown == [("new", OLD_SHOWN), ("replayed", OLD_SHOWN)]
    schema().assert_describes(events)


def test_saving_another_field_reports_that_alone(passage, events):
    events.take()
    passage.text = "a"
    passage.save()
    Passage.objects.update(text="b")
    assert [event.changes for event in events.take()] == [{"text": ["", "a"]}, {"text": ["a", "b"]}]


def test_writing_the_same_vector_is_no_event(passage, events):
    events.take()
    passage.save()
    assert Passage.objects.update(embedding=OLD) == 1
    assert events.take() == []


@pytest.mark.parametrize(
    "write",
    [
        lambda passage: passage.save(),
        lambda passage: Passage.objects.update(embedding=passage.embedding),
        lambda passage: Passage.objects.bulk_update([passage], ["embedding"]),
        lambda passage: Passage.objects.bulk_create(
            [passage], update_conflicts=True, update_fields=["embedding"], unique_fields=["pk"]
        ),
    ],
    ids=["save", "update", "bulk_update", "upsert"],
)
def test_changed_vector_shows_before_and_after(passage, events, write):
    events.take()
    passage.embedding = np.array(NEW)
    write(passage)
    assert Passage.objects.get().embedding.tolist() == NEW
    assert [event.changes for event in events.take()] == [{"embedding": [OLD_SHOWN, NEW_SHOWN]}]


def test_vector_set_to_null_and_back_and_deleted(passage, events):
    events.take()
    passage.embedding = None
    passage.save()
    assert [event.changes for event in events.take()] == [{"embedding": [OLD_SHOWN, None]}]
    passage.embedding = NEW
    passage.save()
    passage.delete()
    assert events.names() == ["update passage", "destroy passage"]


def test_triggers_make_the_same_events(use_triggers, events):
    use_triggers(Passage, capture="both")
    Passage.objects.create(embedding=OLD)
    Passage.objects.update(embedding=NEW)
    assert [event.after("embedding") for event in events.take()] == [OLD_SHOWN, OLD_SHOWN, NEW_SHOWN, NEW_SHOWN]
