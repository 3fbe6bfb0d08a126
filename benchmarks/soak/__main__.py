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

# By delivery: changes, and faults. There are enough faults to last through most of the changes.
SIZES = {"direct": (75_000, 100), "outbox": (20_000, 30)}

parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description="Exits 1 if a promise was broken.")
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
asked = options.database or DATABASES, options.delivery or SIZES, options.capture or ["orm", "triggers"]
runs = [run for run in itertools.product(*asked) if run[2] == "orm" or run[0] == "postgresql"]
if not runs:
    parser.error("triggers need postgresql")

signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that its servers are stopped.
with contextlib.ExitStack() as stack:
    folder = options.logs or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="flu-soak-")))
    stage, results = Stage(stack, folder.resolve(), nodes=3), []
    for database, delivery, capture in runs:
        events, count = SIZES[delivery]
        count = count if options.faults is None else options.faults
        events = options.events or events
        verdict = soak(stage, database, delivery, events, faults.ALL, count, options.seed, options.sabotage, capture)
        title = f"RabbitMQ {stage.version}, {database}, {delivery}, {capture}"
        print(harness.table([title, "Counters", "Links"], verdict.rows()))
        print(harness.table(["Its replica", "Counters", "Memos"], verdict.replica_rows()))
        results.append(summary.Result(database, delivery, capture, count, verdict))
print(table := summary.table(stage.version, results))
if options.rewrite or len(sys.argv) == 1:
    harness.rewrite(f"soak-{stage.version.partition('.')[0]}", table)
sys.exit(not all(result.verdict.is_sound for result in results))
