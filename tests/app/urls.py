from django.urls import include, path

from flu_django.contrib import prometheus
from testproject.urls import urlpatterns as shop_urls
from tests.app import views

urlpatterns = [
    *shop_urls,
    path("write/", views.write),
    path("write/<int:shelf>/", views.write, {"signing_salt": "from the URLconf"}, name="shelve"),
    path("write-async/", views.write_async),
    path("write-atomically/", views.write_atomically),
    path("interleave/", views.interleave),
    path("stream/", views.stream),
    path("echo/", views.echo),
    path("upload/", views.upload),
    path("tracked/", views.tracked),
    path("tracked-async/", views.tracked_async),
    path("tracked-class/", views.TrackedView.as_view()),
    path("tracked-async-class/", views.TrackedAsyncView.as_view()),
    path("api/books/", views.BookApi.as_view(), name="books"),
    path("metrics/", prometheus.metrics),
    path("accounts/", include("django.contrib.auth.urls")),
]
