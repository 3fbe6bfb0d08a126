from celery import shared_task
from django.db import transaction

import flu_django as flu
from testproject.shop.models import Order


@shared_task
@transaction.atomic
def send_invoice(order_id: int) -> None:
    order = Order.objects.get(pk=order_id)
    order.status = Order.Status.INVOICED
    order.save()
    total = sum(line.quantity * line.unit_price for line in order.lines.all())
    flu.publish("invoice sent", {"order_id": order.pk, "total": total}, key=order)
