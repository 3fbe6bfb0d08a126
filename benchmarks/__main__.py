import argparse
import multiprocessing
import sys
from importlib import import_module

from benchmarks import harness

NAMES = ["writes", "workloads", "triggers", "peers", "relay", "sending", "consumers", "crowds", "growth"]
NAMES += ["extremes", "admin", "history", "replicas", "jobs", "latency", "backlogs", "dead_rows"]


def run(name: str, quick: bool) -> None:
    with harness.project():
        for section, text in import_module(f"benchmarks.{name}").measure(quick).items():
            print(f"\n{section}\n{text}", flush=True)
            if not quick:
                harness.rewrite(section, text)


parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measure, and rewrite the docs' tables.")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"Any of: {', '.join(NAMES)}. Default: all.")
parser.add_argument("--quick", action="store_true", help="Smaller, without the peers, and leaving the docs alone.")
options = parser.parse_args()
if unknown := set(options.names) - set(NAMES):
    parser.error(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(NAMES)}")

failed = []
for name in options.names or NAMES:
    # Each has a process and a database of its own, since the rows that one leaves would slow the next.
    part = multiprocessing.get_context("fork").Process(target=run, args=[name, options.quick])
    part.start()
    part.join()
    if part.exitcode:
        failed.append(name)
if failed:
    sys.exit(f"These failed: {', '.join(failed)}.")
