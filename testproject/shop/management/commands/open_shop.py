from typing import Any

from django.contrib.auth.models import User
from django.core.management import BaseCommand, CommandError, call_command

from testproject.shop.databases import migrate_all
from testproject.shop.models import Product
from testproject.storefront.models import QUEUE

_PRODUCTS = {"Coffee beans": "9.50", "Milk jug": "14.00", "Paper filters": "3.20"}


class Command(BaseCommand):
    help = "Set the example shop up, with products and an administrator. It can be run again."

    def handle(self, **options: Any) -> None:
        migrate_all()
        try:
            call_command("flu", "declare")
            call_command("flu", "export", "shop.Tag", "shop.Product", "--queue", QUEUE)  # Rows older than the queue.
        except CommandError as error:  # The consumer declares its queues once the broker is back.
            self.stderr.write(f"{error}\nThe shop opens all the same, and its overview shows the outage.")
        for name, price in _PRODUCTS.items():
            Product.objects.get_or_create(name=name, defaults={"price": price, "stock": 20})
        if not User.objects.filter(username="admin").exists():
            User.objects.create_superuser("admin", password="admin")
        self.stdout.write("The shop is at / and its admin at /admin/. Log in as admin, with the password admin.")
