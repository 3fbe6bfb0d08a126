"""One table of all runs on a broker, as the manual shows it."""

from typing import NamedTuple

from benchmarks import harness
from benchmarks.soak.verdict import Verdict

_DATABASES = {"postgresql": "PostgreSQL", "mariadb": "MariaDB"}
_SETTINGS = {
    ("direct", "orm"): "Defaults",
    ("direct", "triggers"): "Triggers",
    ("outbox", "orm"): "Relay",
    ("outbox", "triggers"): "Triggers and relay",
}


class Result(NamedTuple):
    database: str
    delivery: str
    capture: str
    faults: int
    verdict: Verdict

    @property
    def title(self) -> str:
        return f"{_SETTINGS[self.delivery, self.capture]}, {_DATABASES[self.database]}"


def table(title: str, broker: str, results: list[Result]) -> str:
    columns = [_figures(result, broker) for result in results]
    rows = [[name, *(f"{each[name]:,}" for each in columns)] for name in columns[0]]
    return harness.table([title, *(result.title for result in results)], rows)


def _figures(result: Result, broker: str) -> dict[str, int]:
    verdict = result.verdict
    copies = verdict.copied_counters, verdict.copied_memos

    def total(*names: str) -> int:
        return sum(getattr(tally, name) for tally in (verdict.counters, verdict.links) for name in names)

    of_rabbitmq = {
        "Refused by the broker, and delivered later": total("refused_at_first"),
        "Committed around the loss of an exchange": total("in_gaps"),
        "Of those, brought to the checker by a replay": total("delivered_by_replay"),
        "Of those, handled after a later change": total("handled_late"),
    }
    of_database = {
        "Events that the database broker delivered": verdict.through_database,
        "Waiting in the queue table at the switch": verdict.queued_at_switch,
        "Waiting in the outbox at the switch": verdict.unsent_at_switch,
    }
    return {
        "Faults": result.faults,
        "Events delivered, with those of memos": verdict.events,
        "Committed changes of counters": verdict.counters.committed,
        "Committed changes of links": verdict.links.committed,
        "Lost, phantom, reordered, altered or handled twice": total(
            "lost", "phantom", "reordered", "altered", "twice_handled"
        ),
        "Abandoned, parked or stalled": total("abandoned") + verdict.parked + verdict.stalled,
        "Missing or wrong in the history": total("unrecorded", "misrecorded") + verdict.misrecorded_memos,
        "With a wrong sequence, or wrong in the rebuilt tables": total("misnumbered", "miscopied"),
        "Wrong rows and links in the replica": sum(copy.wrong for copy in copies),
        "Repeated": total("repeated"),
        **(of_rabbitmq if broker == "rabbitmq" else of_database),
        "Attempts that the handler failed on purpose": verdict.retries,
    }
