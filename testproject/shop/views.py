import uuid

from django import forms
from django.contrib import messages
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

import flu_django as flu
from testproject.shop.models import Checkout, Product
from testproject.shop.orders import SoldOutError, place_order


class BuyForm(forms.Form):
    email = forms.EmailField()
    form_id = forms.UUIDField()


def describe_visitor(request: HttpRequest) -> dict[str, str]:
    return {"user": request.user.get_username() or "anonymous"}


@never_cache  # The back button would bring back forms that have been used.
def catalogue(request: HttpRequest) -> HttpResponse:
    offers = [(product, uuid.uuid4()) for product in Product.objects.order_by("name")]
    return render(request, "shop/catalogue.html", {"offers": offers})


@flu.track_requests
@require_POST
def buy(request: HttpRequest, product_id: int) -> HttpResponse:
    product, form = get_object_or_404(Product, pk=product_id), BuyForm(request.POST)
    if not form.is_valid():
        messages.error(request, "Give an email address." if "email" in form.errors else "Press Buy again.")
        return redirect("catalogue")
    try:
        with transaction.atomic():
            checkout, is_new = Checkout.objects.get_or_create(form_id=form.cleaned_data["form_id"])
            if is_new:
                checkout.order_number = place_order(form.cleaned_data["email"], product).pk
                checkout.save()
        messages.success(request, f"Order {checkout.order_number} is placed.")
    except SoldOutError as error:
        messages.error(request, str(error))
    return redirect("catalogue")
