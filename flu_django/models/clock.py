"""The database's clock, which is the only one that workers on different hosts share."""

from typing import Any

from django.db.models import DurationField, Expression, ExpressionWrapper, F
from django.db.models.functions import Now


class UtcNow(Now):
    def as_mysql(self, compiler: Any, connection: Any, **extra_context: Any) -> Any:
        # Now() is in the session's time zone there, which jumps by an hour twice a year.
        return self.as_sql(compiler, connection, template="UTC_TIMESTAMP(6)", **extra_context)


def age_of(field: str) -> Expression:
    return ExpressionWrapper(UtcNow() - F(field), output_field=DurationField())
