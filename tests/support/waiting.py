import threading
import time

from django.db import connections


def wait_until(condition, timeout=30):
    """Poll until the condition gives something true, and return that."""
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        assert waited < timeout, f"still false after {timeout} s"
        time.sleep(min(0.01 + waited / 10, 0.05))  # Polling takes processor time from what is awaited.
    return result


def run_in_threads(*functions):
    """Run the functions side by side, and raise the first error of any."""
    errors = []

    def run(function):
        try:
            function()
        except BaseException as error:
            errors.append(error)
        finally:
            connections.close_all()

    threads = [threading.Thread(target=run, args=[function]) for function in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
