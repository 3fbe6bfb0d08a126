from django.contrib import admin

from testproject.shop.models import Customer, Order, OrderLine, Product, Tag

admin.site.register([Customer, Tag])


@admin.register(Product)
class ProductAdmin(admin.ModelAdmin):
    list_display = ["name", "price", "stock"]


class OrderLineInline(admin.TabularInline):
    model = OrderLine
    extra = 0


@admin.register(Order)
class OrderAdmin(admin.ModelAdmin):
    list_display = ["__str__", "customer", "status", "placed_at"]
    inlines = [OrderLineInline]
