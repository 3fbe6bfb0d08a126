"""Filters for the package's own pages."""

import re

from django import template
from django.utils.html import escape
from django.utils.safestring import SafeString, mark_safe

from flu_django.operations.readable import duration

register = template.Library()
register.filter(duration)


@register.filter
def with_code(advice: str) -> SafeString:
    return mark_safe(re.sub("`([^`]+)`", r"<code>\1</code>", escape(advice)))
