import argparse
import contextlib
import itertools
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks import harness
from benchmarks.soak import faults, sabotage, summary
from benchmarks.soak.run import soak
from benchmarks.soak.stage import DATABASES, Stage
from benchmarks.soak.switch import SWITCHES

# By delivery: changes, and faults. There are enough faults to last through most of the changes.
SIZES = {"direct": (75_000, 100), "outbox": (20_000, 30)}

parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description="Exits 1 if a promise was broken.")
parser.add_argument("--broker", choices=["rabbitmq", "database"], default="rabbitmq", help="The one to start on.")
parser.add_argument("--switch", choices=SWITCHES, default="", help="How to go from the database to RabbitMQ halfway.")
parser.add_argument("--database", choices=DATABASES, action="append", help="Default: both, in turn.")
parser.add_argument("--delivery", choices=SIZES, action="append", help="Who sends. Default: both, in turn.")
parser.add_argument(
    "--capture", choices=["orm", "triggers"], action="append", help="Default: both, wherever triggers can work."
)
parser.add_argument("--events", type=int, help="At least this many. Default: 75,000, or 20,000 with a relay.")
parser.add_argument("--faults", type=int, help="Default: 100, or 30 with a relay.")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument(
    "--sabotage", choices=sabotage.KINDS, default="", help="Break the product, to see the checker fail."
)
parser.add_argument("--logs", type=Path, help="Keep the processes' logs in this new folder.")
parser.add_argument(
    "--rewrite", action="store_true", help="Put the table in the manual, as a run with no options does."
)
options = parser.parse_args()
if options.rewrite and options.sabotage:
    parser.error("the manual does not show a product that was broken on purpose")
if options.switch and options.broker != "database":
    parser.error("a switch needs --broker database")
asked = options.database or DATABASES, options.delivery or SIZES, options.capture or ["orm", "triggers"]
runs = [run for run in itertools.product(*asked) if run[2] == "orm" or run[0] == "postgresql"]
if not runs:
    parser.error("triggers need postgresql")
broker, switch = options.broker, options.switch
# A run that starts on the database aims no fault at RabbitMQ, so it needs one node at most.
kinds, nodes = (faults.ALL, 3) if broker == "rabbitmq" else (faults.WITHOUT_BROKER, 1 if switch else 0)

signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that its servers are stopped.
with contextlib.ExitStack() as stack:
    folder = options.logs or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="flu-soak-")))
    stage, results = Stage(stack, folder.resolve(), nodes), []
    for database, delivery, capture in runs:
        events, count = SIZES[delivery]
        count = count if options.faults is None else options.faults
        events = options.events or events
        run = stage, database, delivery, events, kinds, count, options.seed, options.sabotage, capture
        verdict = soak(*run, broker=broker, switch=switch)
        title = f"RabbitMQ {stage.version}"
        if broker == "database":
            title = f"The database, then {title}" if switch else "The database"
        print(harness.table([f"{title}, {database}, {delivery}, {capture}", "Counters", "Links"], verdict.rows()))
        print(harness.table(["Its replica", "Counters", "Memos"], verdict.replica_rows()))
        results.append(summary.Result(database, delivery, capture, count, verdict))
print(table := summary.table(title, broker, results))
if options.rewrite or len(sys.argv) == 1:
    harness.rewrite("soak-database" if broker == "database" else f"soak-{stage.version.partition('.')[0]}", table)
sys.exit(not all(result.verdict.is_sound for result in results))
