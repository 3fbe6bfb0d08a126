import os

from celery import shared_task

import flu_django as flu


@shared_task(bind=True, default_retry_delay=0)
def work(self, outcome="succeed"):
    flu.publish("worked", {"outcome": outcome, "retries": self.request.retries, "pid": os.getpid()})
    if outcome == "fail":
        raise RuntimeError("the task failed")
    if outcome == "retry" and not self.request.retries:
        raise self.retry()
