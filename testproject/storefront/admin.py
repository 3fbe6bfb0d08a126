from django.contrib import admin
from django.http import HttpRequest

from testproject.storefront.models import Listing


@admin.register(Listing)
class ListingAdmin(admin.ModelAdmin):
    """For reading only: a replica is changed through its source."""

    list_display = ["title", "price"]

    def has_add_permission(self, request: HttpRequest, obj: Listing | None = None) -> bool:
        return False

    has_change_permission = has_delete_permission = has_add_permission
