from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

import flu_django as flu
from testproject.shop.models import Product
from testproject.shop.orders import SoldOutError, place_order


class BuyForm(forms.Form):
    email = forms.EmailField()


def describe_visitor(request: HttpRequest) -> dict[str, str]:
    return {"user": request.user.get_username() or "anonymous"}


def catalogue(request: HttpRequest) -> HttpResponse:
    return render(request, "shop/catalogue.html", {"products": Product.objects.order_by("name")})


@flu.track_requests
@require_POST
def buy(request: HttpRequest, product_id: int) -> HttpResponse:
    product, form = get_object_or_404(Product, pk=product_id), BuyForm(request.POST)
    if not form.is_valid():
        messages.error(request, "Give an email address.")
        return redirect("catalogue")
    try:
        messages.success(request, f"{place_order(form.cleaned_data['email'], product)} is placed.")
    except SoldOutError as error:
        messages.error(request, str(error))
    return redirect("catalogue")
