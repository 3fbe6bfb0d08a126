"""Reads how much memory a process holds. The peers' environments import this too."""

from pathlib import Path


def memory_mb(pid: int | str = "self", *, peak: bool = False) -> float:
    """A process's resident memory, on Linux."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields["VmHWM" if peak else "VmRSS"].split()[0]) / 1024
