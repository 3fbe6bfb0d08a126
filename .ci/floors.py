"""The lowest versions that setup.cfg lets users install. `pins` prints them, and `check` fails on any others.

A resolver's "lowest" mode would not do: where a floor cannot be installed, it takes the next version without a word.
"""

import argparse
import configparser
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

SETUP = Path(__file__).resolve().parents[1] / "setup.cfg"
# Any other extra is one that users install, so a new one cannot go without floors.
DEVELOPMENT_EXTRAS = {"ecosystem", "lint", "test"}


def read_requirements() -> Iterator[Requirement]:
    setup = configparser.ConfigParser()
    setup.read_string(SETUP.read_text())
    extras = [text for name, text in setup["options.extras_require"].items() if name not in DEVELOPMENT_EXTRAS]
    for line in "\n".join([setup["options"]["install_requires"], *extras]).splitlines():
        if line:
            yield Requirement(line)


def read_floors() -> dict[str, Version]:
    declared: dict[str, set[Version]] = {}
    for requirement in read_requirements():
        if requirement.marker is None or requirement.marker.evaluate():
            versions = declared.setdefault(canonicalize_name(requirement.name), set())
            versions.update(Version(bound.version) for bound in requirement.specifier if bound.operator == ">=")
    if unclear := [name for name, versions in declared.items() if len(versions) != 1]:
        sys.exit(f"Give each of these exactly one floor (>=) in setup.cfg: {', '.join(unclear)}.")
    return {name: versions.pop() for name, versions in declared.items()}


def find_differences(floors: dict[str, Version]) -> Iterator[str]:
    for name, floor in floors.items():
        try:
            if (installed := Version(metadata.version(name))) != floor:
                yield f"{name} is at {installed}, but its floor is {floor}."
        except metadata.PackageNotFoundError:
            yield f"{name} is not installed, but its floor is {floor}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["pins", "check"])
    action, floors = parser.parse_args().action, read_floors()
    if action == "check" and (differences := list(find_differences(floors))):
        sys.exit("\n".join(differences))
    for name, floor in floors.items():
        print(f"{name}=={floor}")


if __name__ == "__main__":
    main()
