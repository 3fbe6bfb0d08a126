import threading
from argparse import ArgumentParser
from typing import Any

from django.core.management import BaseCommand, call_command

from flu_django.conf import get_settings
from flu_django.consumers.consumer import Consumer
from flu_django.delivery.relay import make_relays
from flu_django.management.serving import WorkerCommand
from testproject.reports.subscribers import QUEUE as SALES_QUEUE
from testproject.storefront.models import QUEUE as STOREFRONT_QUEUE
from testproject.storefront.watching import verify_after_each_change


class Command(BaseCommand):
    help = "Run the shop's site, its consumer and, under outbox delivery, its relay in one process, until Ctrl-C."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("address", nargs="?", default="", metavar="[HOST:]PORT")

    def handle(self, **options: Any) -> None:
        site = {"args": ["runserver", "--noreload", options["address"]], "daemon": True}
        threading.Thread(target=call_command, **site).start()
        threading.Thread(target=verify_after_each_change, daemon=True).start()
        relays = make_relays() if get_settings().delivery == "outbox" else []
        consumer = Consumer([SALES_QUEUE, STOREFRONT_QUEUE])
        WorkerCommand(self).serve([*relays, *consumer.loops], {"metrics": None, "probe": None}, consumer.pruners)
        self.stdout.write("The shop is closed.")
