"""What the demo does to the replica behind its consumer's back."""

from django.db import connections

from testproject.storefront.router import STOREFRONT

_UNKNOWN_KEY = 999_999


def damage(mispriced: int, deleted: int) -> list[str]:
    """Takes the keys of two listings, and returns the statements that it ran."""
    statements = [
        f"UPDATE storefront_listing SET price = 0.99 WHERE id = {mispriced:d}",
        f"DELETE FROM storefront_listing_tags WHERE listing_id = {deleted:d}",
        f"DELETE FROM storefront_listing WHERE id = {deleted:d}",
        # A demo that was interrupted may have left this row.
        f"REPLACE INTO storefront_listing (id, title, price) VALUES ({_UNKNOWN_KEY}, 'Ghost', 1)",
    ]
    with connections[STOREFRONT].cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)
    return statements
