from django.http import HttpRequest, HttpResponse
from django.urls import path

from benchmarks.contenders.app.models import Item


def create(request: HttpRequest) -> HttpResponse:
    return HttpResponse(str(Item.objects.create().pk), headers={"Content-Type": "text/plain"})


urlpatterns = [path("", create)]
