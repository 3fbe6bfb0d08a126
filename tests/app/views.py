import asyncio

from django.db import transaction
from django.http import Http404, HttpResponse, JsonResponse, StreamingHttpResponse
from django.views import View
from rest_framework.authentication import TokenAuthentication
from rest_framework.permissions import IsAuthenticated
from rest_framework.response import Response
from rest_framework.views import APIView

import flu_django as flu
from tests.app.models import Book

_second_has_written = asyncio.Event()


def describe_user(request):
    return {"user": request.headers.get("X-User") or request.user.get_username()}


def write(request, **arguments):
    Book.objects.create(title=request.GET.get("title", ""))
    if "missing" in request.GET:
        raise Http404
    if "fail" in request.GET:
        raise RuntimeError("the view failed")
    return HttpResponse("written")


async def write_async(request):
    await Book.objects.acreate()
    return HttpResponse("written")


@flu.track_requests
@transaction.atomic
def write_atomically(request):
    return write(request)


async def interleave(request):
    """The first user's request writes before and after the whole of the second's."""
    user = request.headers["X-User"]
    await Book.objects.acreate(title=user)
    if user == "first":
        await _second_has_written.wait()
        await Book.objects.acreate(title=user)
    _second_has_written.set()
    return HttpResponse("written")


def stream(request):
    def lines():
        yield "first"
        Book.objects.create()
        yield "second"

    async def async_lines():
        yield "first"
        await Book.objects.acreate()
        yield "second"

    flu.publish("streaming", {})
    return StreamingHttpResponse(async_lines() if "async" in request.GET else lines())


def echo(request):
    """Reads the body as a stream, and answers with its size."""
    return HttpResponse(str(len(request.read())))


def upload(request):
    return JsonResponse({name: file.read().decode() for name, file in request.FILES.items()})


@flu.track_requests(metadata=lambda request: {"method": request.method}, exclude=["noise"], emitter="front")
def tracked(request):
    return write(request)


@flu.track_requests
async def tracked_async(request):
    return await write_async(request)


@flu.track_requests
class TrackedView(View):
    def get(self, request):
        return write(request)


@flu.track_requests
class TrackedAsyncView(View):
    async def get(self, request):
        return await write_async(request)


@flu.track_requests
class BookApi(APIView):
    authentication_classes = [TokenAuthentication]
    permission_classes = [IsAuthenticated]

    def post(self, request):
        return Response({"pk": Book.objects.create(title=request.data["title"]).pk}, status=201)
