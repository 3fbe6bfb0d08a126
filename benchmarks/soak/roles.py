"""What the soak's processes run: python -m benchmarks.soak.roles NAME ROLE [ARGUMENT...]"""

import os
import sys

import django
from django.apps import apps
from django.core.management import execute_from_command_line

from benchmarks.soak import sabotage

if __name__ == "__main__":
    name, role, *arguments = sys.argv[1:]
    django.setup()
    if apps.is_installed("benchmarks.soak.app"):
        from benchmarks.soak.app import writers

    if broken := os.environ.get("FLU_SOAK_SABOTAGE"):
        sabotage.KINDS[broken]()
    if role in ("set-up", "set-up-replica"):
        execute_from_command_line(["manage.py", "migrate", "--run-syncdb"])
        execute_from_command_line(["manage.py", "flu", "declare"])
        if role == "set-up":
            writers.create_rows()
    elif role == "replicate":
        execute_from_command_line(["manage.py", "flu", "consume", *arguments])
    elif role == "write":
        writers.write(name, float(arguments[0]))
    elif role == "linger":
        writers.linger(name)
    else:
        execute_from_command_line(["manage.py", "flu", role, *arguments])
