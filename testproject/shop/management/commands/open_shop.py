import shlex
import sys
from pathlib import Path
from typing import Any

from django.contrib.auth.models import User
from django.core.management import BaseCommand
from django.db import transaction

from flu_django.conf import get_settings
from testproject.shop.brokers import describe_broker, suggest_rabbitmq
from testproject.shop.databases import migrate_all
from testproject.shop.models import Product

_PRODUCTS = {"Coffee beans": "9.50", "Milk jug": "14.00", "Paper filters": "3.20"}


class Command(BaseCommand):
    help = "Set the example shop up. The first time, it gets products and an administrator."

    def handle(self, **options: Any) -> None:
        migrate_all()
        with transaction.atomic():
            if not User.objects.exists():  # Only once, so that what you rename or delete does not come back.
                User.objects.create_superuser("admin", password="admin")
                Product.objects.bulk_create(
                    Product(name=name, price=price, stock=20) for name, price in _PRODUCTS.items()
                )
        self.stdout.write("The shop is at / and its admin at /admin/. Log in as admin, with the password admin.")
        self.stdout.write(f"{describe_broker()}\n{suggest_rabbitmq('serve')}")
        activate = shlex.quote(str(Path(sys.executable).with_name("activate")))
        self.stdout.write("To run a command that the admin advises, open a second terminal in this folder, and type:")
        self.stdout.write(f"    . {activate}")
        if not get_settings().in_database:
            self.stdout.write("Give FLU_BROKER_URL the same value there.")
