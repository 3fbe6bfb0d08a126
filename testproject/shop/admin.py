from django.contrib import admin

from flu_django.admin import HistoryMixin
from testproject.shop.models import Customer, Order, OrderLine, Product, Tag

admin.site.register(Tag)


@admin.register(Customer)
class CustomerAdmin(HistoryMixin, admin.ModelAdmin):
    search_fields = ["email"]


@admin.register(Product)
class ProductAdmin(HistoryMixin, admin.ModelAdmin):
    list_display = ["name", "price", "stock"]


class OrderLineInline(admin.TabularInline):
    model = OrderLine
    extra = 0


@admin.register(Order)
class OrderAdmin(HistoryMixin, admin.ModelAdmin):
    list_display = ["__str__", "customer", "status", "placed_at"]
    inlines = [OrderLineInline]
