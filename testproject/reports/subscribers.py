from decimal import Decimal

from django.conf import settings
from django.db.models import F

import flu_django as flu
from testproject.reports.models import ProductSales

QUEUE = f"{settings.FLU['EXCHANGE']}.sales"


@flu.subscribe(QUEUE, name=["create product", "update product"], status=["new", "replayed"])
def name_product(event: flu.Event) -> None:
    if event.changed("name"):
        ProductSales.objects.update_or_create(product_id=event.entity_id, defaults={"name": event.after("name")})


@flu.subscribe(QUEUE, name="create order_line")
def count_sale(event: flu.Event) -> None:
    """Adding up is safe: the inbox keeps a repeated event from being counted twice."""
    units, price = event.after("quantity"), Decimal(event.after("unit_price"))
    sales, _ = ProductSales.objects.get_or_create(product_id=event.associations["product_id"])
    sales.units, sales.revenue = F("units") + units, F("revenue") + units * price
    sales.save()


@flu.subscribe(QUEUE, entity="order")
def note_order(event: flu.Event) -> None:
    """An event that a handler publishes names its cause, which the admin shows."""
    if event.changed("status") and event.after("status") == "invoiced":
        flu.publish("order booked", {"order_id": event.entity_id}, key=event.key)
