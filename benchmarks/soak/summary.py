"""One table of all runs on a broker, as the manual shows it."""

from typing import NamedTuple

from benchmarks import harness
from benchmarks.soak.verdict import Verdict

_DATABASES = {"postgresql": "PostgreSQL", "mariadb": "MariaDB"}


class Result(NamedTuple):
    database: str
    delivery: str
    capture: str
    faults: int
    verdict: Verdict

    @property
    def title(self) -> str:
        kind = self.delivery if self.capture == "orm" else self.capture
        return f"{kind.capitalize()}, {_DATABASES[self.database]}"


def table(broker_version: str, results: list[Result]) -> str:
    columns = [_figures(result) for result in results]
    rows = [[name, *("" if each[name] is None else f"{each[name]:,}" for each in columns)] for name in columns[0]]
    return harness.table([f"RabbitMQ {broker_version}", *(result.title for result in results)], rows)


def _figures(result: Result) -> dict[str, int | None]:
    """None where a count means nothing under that delivery."""
    verdict, is_direct = result.verdict, result.delivery == "direct"
    copies = verdict.copied_counters, verdict.copied_memos

    def total(*names: str) -> int:
        return sum(getattr(tally, name) for tally in (verdict.counters, verdict.links) for name in names)

    return {
        "Faults": result.faults,
        "Events delivered, with those of memos": verdict.events,
        "Committed changes of counters": verdict.counters.committed,
        "Committed changes of links": verdict.links.committed,
        "Lost, phantom, reordered, altered or handled twice": total(
            "lost", "phantom", "reordered", "altered", "twice_handled"
        ),
        "Parked or stalled": verdict.parked + verdict.stalled,
        "Missing or wrong in the history": total("unrecorded", "misrecorded"),
        "With a wrong sequence, or wrong in the rebuilt tables": (
            None if is_direct else total("misnumbered", "miscopied")
        ),
        "Wrong rows and links in the replica": sum(copy.wrong for copy in copies),
        "Repeated": total("repeated"),
        "Refused by the broker, and delivered later": total("refused_at_first"),
        "Abandoned": total("abandoned"),
        "Lost with a killed writer": total("lost_with_killed_writers") if is_direct else None,
        "Left out of the history by a killed writer": total("unrecorded_by_killed_writers") if is_direct else None,
        "Differences in the replica that direct delivery allows": (
            sum(copy.excused for copy in copies) if is_direct else None
        ),
        "Attempts that the handler failed on purpose": verdict.retries,
    }
