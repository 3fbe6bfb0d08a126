from django.db import connection, models

import flu_django as flu


def tenant_emitter(instance=None):
    return f"shop-{connection.schema_name}"


@flu.track(emitter=tenant_emitter)
class Order(models.Model):
    total = models.IntegerField(default=0)
