from django.contrib import admin

from testproject.reports.models import ProductSales

admin.site.register(ProductSales, list_display=["name", "units", "revenue"])
