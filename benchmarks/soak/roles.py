"""What the soak's processes run: python -m benchmarks.soak.roles NAME ROLE [ARGUMENT...]"""

import os
import sys

import django
from django.apps import apps
from django.core.management import execute_from_command_line

from benchmarks.soak import sabotage


def _name_leases() -> None:
    """The lease's row names its holder by a random id. This lets the stage find that id in the process's log."""
    from flu_django.delivery.lease import SenderLease

    initialize = SenderLease.__init__

    def initialize_and_tell(lease, *arguments):
        initialize(lease, *arguments)
        print(f"It would send as {lease._holder}.", file=sys.stderr, flush=True)

    SenderLease.__init__ = initialize_and_tell


if __name__ == "__main__":
    name, role, *arguments = sys.argv[1:]
    django.setup()
    if apps.is_installed("benchmarks.soak.app"):
        from benchmarks.soak.app import writers

    if role in ("write", "consume"):
        _name_leases()
    if broken := os.environ.get("FLU_SOAK_SABOTAGE"):
        sabotage.KINDS[broken]()
    if role in ("set-up", "set-up-replica"):
        execute_from_command_line(["manage.py", "migrate", "--run-syncdb"])
        execute_from_command_line(["manage.py", "flu", "declare"])
        if role == "set-up":
            writers.create_rows()
    elif role == "declare-replica":
        execute_from_command_line(["manage.py", "flu", "declare"])
    elif role == "replicate":
        execute_from_command_line(["manage.py", "flu", "consume", *arguments])
    elif role == "write":
        writers.write(name, float(arguments[0]))
    elif role == "linger":
        writers.linger(name)
    else:
        execute_from_command_line(["manage.py", "flu", role, *arguments])
