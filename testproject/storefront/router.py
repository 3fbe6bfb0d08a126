from typing import Any

from django.db.models import Model

# The name of the app, and of its database.
STOREFRONT = "storefront"


class StorefrontRouter:
    def db_for_read(self, model: type[Model], **hints: Any) -> str | None:
        return STOREFRONT if model._meta.app_label == STOREFRONT else None

    db_for_write = db_for_read

    def allow_migrate(self, db: str, app_label: str, **hints: Any) -> bool | None:
        """flu_django's tables go in both, since a replica's bookkeeping commits with its rows."""
        if app_label == "flu_django":
            return None
        return (db == STOREFRONT) == (app_label == STOREFRONT)
