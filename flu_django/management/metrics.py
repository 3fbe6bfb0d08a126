"""The `--metrics` flag of workers, which have no web server for Prometheus to scrape."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from importlib.util import find_spec

from flu_django.exceptions import ConfigurationError

Address = tuple[str, int]


def add_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--metrics",
        type=parse_address,
        metavar="[HOST:]PORT",
        help="Serve Prometheus metrics at this address. The default host is 127.0.0.1.",
    )


def serve(address: Address | None) -> None:
    if address is None:
        return
    if not find_spec("prometheus_client"):
        raise ConfigurationError("--metrics needs prometheus-client. Run: pip install 'flu-django[prometheus]'")
    from flu_django.contrib import prometheus

    host, port = address
    try:
        prometheus.serve(port, host)
    except (OSError, UnicodeError) as error:
        raise ConfigurationError(f"Cannot serve metrics at {host}:{port} ({error}). Choose another address.") from error


def parse_address(text: str) -> Address:
    host, _, port = text.strip().rpartition(":")
    if not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise ArgumentTypeError(f"{text!r} ends in no port. Write 9100, or 0.0.0.0:9100.")
    return host.strip("[]") or "127.0.0.1", int(port)
