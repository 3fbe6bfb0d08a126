import argparse
from importlib import import_module

from benchmarks import harness

NAMES = ["writes", "workloads", "triggers", "peers", "relay", "consumers", "crowds", "growth", "extremes", "admin"]
NAMES += ["history", "replicas"]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measure, and rewrite the docs' tables.")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"Any of: {', '.join(NAMES)}. Default: all.")
parser.add_argument("--quick", action="store_true", help="Smaller, without the peers, and leaving the docs alone.")
options = parser.parse_args()
if unknown := set(options.names) - set(NAMES):
    parser.error(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(NAMES)}")

with harness.project():
    for name in options.names or NAMES:
        for section, text in import_module(f"benchmarks.{name}").measure(options.quick).items():
            print(f"\n{section}\n{text}", flush=True)
            if not options.quick:
                harness.rewrite(section, text)
