"""`flu replay`, against real queues and consumers."""

import re
import signal
from datetime import timedelta

import pytest
from django.core.management import CommandError

import flu_django as flu
from flu_django.delivery.recording.history import store
from flu_django.history.fates import fates_of
from flu_django.management import terminal
from flu_django.models import ParkedEvent, RecordedEvent
from flu_django.models.deferred import DeferredEvent
from flu_django.workers import activity
from tests.history import rows
from tests.support.waiting import wait_until


def resuming(text):
    return re.findall(r"To go on from there, add (.*)", text)[-1].split()


def test_replay_sends_the_same_bytes_in_order_to_one_queue(each_database, watched, flu_command, monkeypatch):
    monkeypatch.setattr(terminal, "PROGRESS_SECONDS", 0)
    bodies = [rows.body(key=f"order:{number % 7}", age=timedelta(seconds=2000 - number)) for number in range(1100)]
    store(bodies[::-1])
    queue = watched.bind("mended", "nothing")
    assert "Would send 158 events" in flu_command("replay", "--queue", queue, "--key", "order:0", "--dry-run")
    assert "Sent 1,100 events" in flu_command("replay", "--queue", queue)
    assert "Replayed 1,000 of 1,100 events so far. To go on" in flu_command.err.getvalue()
    assert [message.body for message in watched.drain(queue)] == bodies
    assert (watched.take(), RecordedEvent.objects.count()) == ([], 1100)


@pytest.mark.parametrize("transport", ["rabbitmq", "database", "filesystem", "memory"])
def test_missing_queue_is_refused(database, rabbit, configure, flu_command, tmp_path, transport):
    urls = {"rabbitmq": rabbit.url, "filesystem": f"filesystem://{tmp_path}"}
    configure(BROKER_URL=urls.get(transport, f"{transport}://"))
    flu.subscribe("billing", id="bill")(print)
    rows.recorded()
    with pytest.raises(CommandError, match=r"no queue 'biling', so nothing was sent.*Did you mean 'billing'"):
        flu_command("replay", "--queue", "biling")
    assert not list(tmp_path.glob("messages/*"))


def test_full_queue_stops_the_replay_where_it_can_go_on(database, rabbit, flu_command):
    sent = [rows.recorded(age=timedelta(days=6)).event_id for _ in range(5)]
    queue = rabbit.bind("small", "nothing", **{"x-max-length": 3, "x-overflow": "reject-publish"})
    with pytest.raises(CommandError, match="stopped after 3 events") as stop:
        flu_command("replay", "--queue", queue, "--since", "9d", "--before", "1h")
    arrived = rabbit.drain(queue)
    flu_command("replay", "--queue", queue, "--since", "1d", "--before", "1h", *resuming(str(stop.value)))
    assert [message.properties["message_id"] for message in arrived + rabbit.drain(queue)] == sent


def test_events_that_the_inbox_has_forgotten_need_again(database, watched, flu_command):
    store([rows.body(age=timedelta(days=days, hours=1)) for days in range(90)])
    with pytest.raises(CommandError, match=r"83 events older than INBOX_DAYS \(7\).*--since 7d, or add --again"):
        flu_command("replay", "--queue", watched.queue)
    assert watched.take() == []
    assert "Sent 7 events" in flu_command("replay", "--queue", watched.queue, "--since", "7d")
    assert "Sent 90 events" in flu_command("replay", "--queue", watched.queue, "--again")


def test_consumer_whose_inbox_is_shorter_parks_what_it_may_have_handled(consumers, flu_command):
    queue = consumers.queue(handlers=["record_batch"], subscribe={"batch": 10})
    old, _ = (rows.recorded("work", data={"number": n}, age=timedelta(days=days)) for n, days in enumerate([3, 0]))
    flu_command("replay", "--queue", queue)
    consumers.start(flu={"INBOX_DAYS": 1})
    assert (consumers.handled(1), ParkedEvent.objects.get().event_id) == ([1], old.event_id)
    flu_command("parked", "retry", "--all")
    assert consumers.handled(2) == [1, 0]


def test_replay_does_not_say_that_a_handler_without_an_inbox_skips(consumers, flu_command):
    queue = consumers.queue(subscribe={"atomic": False})
    rows.recorded("work")
    assert "atomic=False keeps no record" in flu_command("replay", "--queue", queue, "--dry-run")


def test_interrupted_replay_says_how_to_resume(database, rabbit, processes, flu_command):
    store([rows.body() for _ in range(300)])
    queue = rabbit.bind("mended", "nothing")
    replay = processes.manage("flu", "replay", "--queue", queue, "--rate", "10", "--again")
    wait_until(lambda: rabbit.channel.queue_declare(queue, passive=True).message_count > 2)
    replay.send_signal(signal.SIGTERM)
    flu_command("replay", "--queue", queue, "--again", *resuming(replay.finish(1)))
    messages = rabbit.drain(queue)
    assert list(dict.fromkeys(message.properties["message_id"] for message in messages)) == rows.ids()
    assert len(messages) <= 301 and len({message.headers["flu-again"] for message in messages}) == 1


@pytest.mark.soak
def test_inbox_skips_what_it_has_handled_unless_asked_and_then_once(consumers, flu_command):
    missed = consumers.send(2)  # Before the queue existed.
    queue = consumers.queue()
    consumers.send(2)
    consumers.start()
    assert consumers.handled(2) == [2, 3]
    assert [fate.state for fate in fates_of(missed)[missed[0].id]] == ["pending"]
    flu_command("replay", "--queue", queue)
    assert consumers.handled(4) == [2, 3, 0, 1]
    for _ in range(2):  # The second is what a lost ack, or a resumed replay, repeats.
        flu_command("replay", "--queue", queue, "--again", "--resume-after", "0-0.abc")
    flu_command("replay", "--queue", queue)
    consumers.send()
    assert consumers.handled(9) == [2, 3, 0, 1, 0, 1, 2, 3, 4]
    assert [fate.state for fate in fates_of(missed)[missed[0].id]] == ["handled"]
    wait_until(lambda: activity.read()["handled"].past_hour == 9)


def test_event_that_is_handled_again_may_wait_fail_and_be_retried(consumers, flu_command, tmp_path):
    queue = consumers.queue(max_attempts=2, retry_delay=3600, max_retry_delay=3600)
    consumers.open("mended")
    first, second = consumers.send(2, key="order:1", fail_until="mended")
    consumers.start()
    consumers.handled(2)
    (tmp_path / "mended").unlink()
    flu_command("replay", "--queue", queue, "--again")
    consumers.deferred(2)
    assert fates_of([first])[first.id][0].state == "deferred"
    flu_command("deferred", "run", first.id)
    wait_until(lambda: DeferredEvent.objects.filter(event_id=second.id, attempts=1, holder="").exists())
    assert fates_of([first])[first.id][0].state == "parked"
    consumers.open("mended")
    flu_command("deferred", "run", "--all")
    flu_command("parked", "retry", "--all", "--overtaken")
    assert consumers.handled(4) == [0, 1, 1, 0]


def test_events_that_a_queue_does_not_want_are_passed_over(consumers, processes, flu_command):
    consumers.send(name="other")
    consumers.send()
    queue = consumers.queue()
    assert "No handler of that queue wants the other 1." in flu_command("replay", "--queue", queue, "--dry-run")
    # From a project that does not have the queue's handlers, as a producer has not.
    assert "Sent 2 events" in processes.manage("flu", "replay", "--queue", queue).finish()
    consumers.start()
    assert (consumers.handled(1), ParkedEvent.objects.count(), DeferredEvent.objects.count()) == ([1], 0, 0)


def test_replay_that_stops_before_its_first_confirm_keeps_its_id(database, rabbit, flu_command):
    sent, queue = [rows.recorded().event_id for _ in range(2)], rabbit.refuse("nothing")
    with pytest.raises(CommandError, match="stopped after 0 events") as stop:
        flu_command("replay", "--queue", queue, "--again")
    flu_command("replay", "--queue", rabbit.queue, "--again", *(flags := resuming(str(stop.value))))
    assert [event.id for event in rabbit.take(2)] == sent
    assert flags[0].endswith(rabbit.messages[0].headers["flu-again"])


def test_two_replays_that_meet_in_a_batch_are_each_handled(consumers, flu_command):
    consumers.send()
    queue = consumers.queue(handlers=["succeed_batch"], subscribe={"batch": 10})
    for _ in range(2):
        flu_command("replay", "--queue", queue, "--again")
    consumers.start()
    assert consumers.handled(2) == [0, 0]
