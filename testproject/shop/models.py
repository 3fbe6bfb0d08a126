from django.db import models

import flu_django as flu


@flu.track(mask=["iban"])
class Customer(models.Model):
    email = models.EmailField(unique=True)
    iban = models.CharField("IBAN", max_length=34, blank=True)

    def __str__(self) -> str:
        return self.email


class Tag(models.Model):
    label = models.CharField(max_length=40, unique=True)

    def __str__(self) -> str:
        return self.label


@flu.track
class Product(models.Model):
    name = models.CharField(max_length=100)
    price = models.DecimalField(max_digits=8, decimal_places=2)
    stock = models.PositiveIntegerField(default=0)
    tags = models.ManyToManyField(Tag, blank=True)
    updated_at = models.DateTimeField(auto_now=True)

    def __str__(self) -> str:
        return self.name


@flu.track(metadata=lambda order: {"customer": order.customer.email})
class Order(models.Model):
    class Status(models.TextChoices):
        PLACED = "placed"
        INVOICED = "invoiced"

    customer = models.ForeignKey(Customer, models.CASCADE, related_name="orders")
    status = models.CharField(max_length=16, choices=Status.choices, default=Status.PLACED)
    placed_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return f"Order {self.pk}"


@flu.track
class OrderLine(models.Model):
    order = models.ForeignKey(Order, models.CASCADE, related_name="lines")
    product = models.ForeignKey(Product, models.PROTECT)
    quantity = models.PositiveIntegerField(default=1)
    unit_price = models.DecimalField(max_digits=8, decimal_places=2)

    def __str__(self) -> str:
        return f"{self.quantity} x {self.product}"


class Checkout(models.Model):
    """Which order a form has placed, so that sending the same form again places no second one."""

    form_id = models.UUIDField(primary_key=True)
    order_number = models.BigIntegerField(null=True)

    def __str__(self) -> str:
        return str(self.form_id)
