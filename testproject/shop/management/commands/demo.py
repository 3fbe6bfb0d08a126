import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any

from django.conf import settings
from django.core.management import BaseCommand, CommandError, call_command
from django.db.models import F
from django.test import override_settings

import flu_django as flu
from flu_django.advice import command
from flu_django.broker.families import broker_at
from flu_django.conf import get_settings
from flu_django.consumers.consumer import Consumer
from flu_django.delivery.relay import make_relays
from flu_django.events import wire
from flu_django.models import OutboxEvent
from flu_django.operations.readable import format_event
from flu_django.workers import drain
from testproject.reports.models import ProductSales
from testproject.reports.subscribers import QUEUE as SALES_QUEUE
from testproject.shop.brokers import describe_broker, suggest_rabbitmq
from testproject.shop.databases import migrate_all
from testproject.shop.models import Customer, Product, Tag
from testproject.shop.orders import SoldOutError, place_order
from testproject.storefront.damage import damage
from testproject.storefront.models import QUEUE as STOREFRONT_QUEUE
from testproject.storefront.models import Listing

_QUIET_SECONDS = 0.2
_PATIENCE_SECONDS = 30


class Command(BaseCommand):
    help = "Make changes in the shop, and print the events that are published."

    def handle(self, **options: Any) -> None:
        migrate_all()
        logging.getLogger("flu_django").addHandler(logging.StreamHandler(self.stdout))
        url = get_settings().broker_urls[0]
        self.stdout.write(describe_broker())
        try:
            with _flu_settings(DELIVERY="direct"), broker_at(url, get_settings()).tap("#") as self._tap:
                beans = self._show_changes()
                self._show_rollback(beans)
                self._show_abandonment()
                self._show_outbox(beans)
                self._show_consumer(beans)
            with _flu_settings(DELIVERY="outbox"):
                self._show_replica(beans)
        except flu.FluError as error:
            raise CommandError(f"{error} Check FLU_BROKER_URL, or unset it to run with no broker.") from None
        self.stdout.write(f"\n{suggest_rabbitmq('demo')}Next: `make serve` opens this shop and its admin.")

    def _show_changes(self) -> Product:
        self._heading("A create, a many-to-many change and an update with F()")
        beans = Product.objects.create(name="Espresso beans", price="9.50", stock=10)
        beans.tags.add(Tag.objects.get_or_create(label="organic")[0])
        Product.objects.filter(pk=beans.pk).update(price=F("price") + Decimal("2.50"))
        beans.refresh_from_db()
        self._print_arrivals()

        self._heading("An order in one transaction, then its Celery task. The IBAN is masked")
        self._email = f"customer{beans.pk}@example.com"
        Customer.objects.create(email=self._email, iban="GB33BUKB20201555555555")
        place_order(self._email, beans, quantity=2)
        self._print_arrivals()
        return beans

    def _show_rollback(self, beans: Product) -> None:
        self._heading("A rollback: an order and its line are written, and then the stock runs out")
        with contextlib.suppress(SoldOutError):
            place_order(self._email, beans, quantity=500)
        self._print_arrivals()

    def _show_abandonment(self) -> None:
        self._heading("An event over MAX_EVENT_BYTES is abandoned, and kept for the admin")
        with _flu_settings(MAX_EVENT_BYTES=1000):
            event = flu.publish("newsletter sent", {"text": "Fresh beans are in. " * 60})
            flu.flush()
        self._flu("abandoned", "list", event.id)
        self._print_arrivals()
        self._heading("With the limit raised, it is retried")
        self._flu("abandoned", "retry", event.id)
        self._print_arrivals()

    def _show_outbox(self, beans: Product) -> None:
        self._heading('With DELIVERY = "outbox", events commit as rows, and a relay sends them')
        with _flu_settings(DELIVERY="outbox"):
            place_order(self._email, beans)
            self.stdout.write(f"{OutboxEvent.objects.count()} events wait in the outbox.")
            self._flu("relay", "--once")
        self._print_arrivals()

    def _show_consumer(self, beans: Product) -> None:
        self._heading("A second app consumes these events, and keeps a sales report")
        with _running(Consumer([SALES_QUEUE]).loops):
            _wait_for("The sales report", ProductSales.objects.filter(pk=beans.pk, units=3).exists)
        self.stdout.write(str(ProductSales.objects.get(pk=beans.pk)))

    def _show_replica(self, beans: Product) -> None:
        self._heading("A third app keeps a replica in a second database, and warns of events that had no outbox")
        self._flu("export", "shop.Tag", "shop.Product", "--queue", STOREFRONT_QUEUE)  # For rows older than the queue.
        kettle = Product.objects.create(name="Kettle", price="40.00", stock=5)
        kettle.tags.add(Tag.objects.get_or_create(label="steel")[0])
        verify = ("verify", "shop.Product", "--queue", STOREFRONT_QUEUE)
        with _running([*make_relays(), *Consumer([STOREFRONT_QUEUE]).loops]):
            for product in (beans, kettle):
                copy = Listing.objects.filter(pk=product.pk, price=product.price, tags__label__isnull=False)
                _wait_for("The replica", copy.exists)
            self._print_listings(beans, kettle)

            self._heading("Raw SQL damages the replica, and a comparison through its queue finds where")
            self.stdout.write("\n".join(damage(mispriced=beans.pk, deleted=kettle.pk)))
            try:
                self._flu(*verify)
            except CommandError as error:  # It exits with 1 over any difference.
                self.stdout.write(str(error))

            self._heading("A repair sends only what differs")
            self._flu(*verify, "--repair")
            self._flu(*verify)
            self._print_listings(beans, kettle)

    def _print_listings(self, *products: Product) -> None:
        for listing in Listing.objects.filter(pk__in=[product.pk for product in products]).order_by("pk"):
            self.stdout.write(f"Listing {listing.pk}: {listing}, tagged {', '.join(map(str, listing.tags.all()))}")

    def _heading(self, text: str) -> None:
        self.stdout.write(self.style.MIGRATE_HEADING(f"\n== {text}"))

    def _flu(self, *arguments: str) -> None:
        self.stdout.write(f"$ python manage.py flu {' '.join(arguments)}")
        call_command("flu", *arguments, stdout=self.stdout)

    def _print_arrivals(self) -> None:
        flu.flush(_PATIENCE_SECONDS)
        events = [wire.decode(sighting.body) for sighting in iter(lambda: self._tap.receive(_QUIET_SECONDS), None)]
        self.stdout.write("\n".join(map(format_event, events)) or "Nothing was published.")


def _flu_settings(**keys: object) -> override_settings:
    return override_settings(FLU={**settings.FLU, **keys})


@contextlib.contextmanager
def _running(loops: Sequence[drain.WorkLoop]) -> Iterator[None]:
    worker = threading.Thread(target=drain.serve, args=[loops, _PATIENCE_SECONDS])
    worker.start()
    try:
        yield
    finally:
        for loop in loops:
            loop.stop()
        worker.join()


def _wait_for(subject: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise CommandError(f"{subject} did not catch up. {command('status')} may say why.")
        time.sleep(0.05)
