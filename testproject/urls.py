from django.contrib import admin
from django.urls import path

from testproject.shop import views

urlpatterns = [
    path("", views.catalogue, name="catalogue"),
    path("products/<int:product_id>/buy/", views.buy, name="buy"),
    path("admin/", admin.site.urls),
]
