"""A project that runs on the releases and on the present code alike, whichever PYTHONPATH names."""

import atexit

from django.core.management import execute_from_command_line
from shop.origin import tell_origin

atexit.register(tell_origin)
execute_from_command_line()
