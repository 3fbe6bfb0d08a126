from functools import partial

from django.db import transaction
from django.db.models import F

from testproject.shop.models import Customer, Order, Product
from testproject.shop.tasks import send_invoice


class SoldOutError(Exception):
    pass


@transaction.atomic
def place_order(email: str, product: Product, quantity: int = 1) -> Order:
    customer, _ = Customer.objects.get_or_create(email=email)
    order = customer.orders.create()
    order.lines.create(product=product, quantity=quantity, unit_price=product.price)
    if not Product.objects.filter(pk=product.pk, stock__gte=quantity).update(stock=F("stock") - quantity):
        raise SoldOutError(f"{product} is sold out.")
    transaction.on_commit(partial(send_invoice.delay, order.pk))
    return order
