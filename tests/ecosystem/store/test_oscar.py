import random
from datetime import timedelta
from decimal import Decimal

import pytest
from django.apps import apps
from django.contrib.auth.models import User
from django.contrib.sites.models import Site
from django.db import models, transaction
from django.urls import reverse
from django.utils import timezone
from oscar.apps.address.models import Country
from oscar.apps.basket.models import Basket
from oscar.apps.catalogue.models import Category, Product, ProductClass
from oscar.apps.offer.models import Benefit, Condition, ConditionalOffer, Range
from oscar.apps.order.models import Order, ShippingEventType
from oscar.apps.order.processing import EventHandler
from oscar.apps.partner.models import Partner, StockRecord
from oscar.apps.voucher.models import Voucher

from flu_django.conf import get_settings
from flu_django.testing import deliver
from tests.ecosystem.copies import Copy
from tests.replicas.copies import Project, loose_key

# Every table of Oscar's. Several are called Line, so each is named after its app too.
MODELS = {
    model._meta.label_lower.replace(".", "_"): model
    for model in apps.get_models()
    if model.__module__.startswith("oscar.") and model._meta.managed and not model._meta.proxy
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:haystack")


@pytest.fixture(autouse=True)
def site(database, events):
    Site.objects.update_or_create(pk=1, defaults={"domain": "testserver"})


@pytest.fixture
def tracked(configure):
    configure(MODELS={model._meta.label: {"entity": name} for name, model in MODELS.items()})


def open_the_store():
    Country.objects.create(iso_3166_1_a2="GB", printable_name="United Kingdom", is_shipping_country=True)
    books, partner = ProductClass.objects.create(name="Book"), Partner.objects.create(name="Depot")
    books.attributes.create(name="Pages", code="pages", type="integer")
    novels = Category.add_root(name="Books").add_child(name="Novels")
    for title, price in {"Dune": "9.50", "Emma": "4", "Ulysses": "12.25"}.items():
        product = Product(title=title, product_class=books)
        product.attr.pages = 300
        product.save()
        product.categories.add(novels)
        product.stockrecords.create(partner=partner, partner_sku=title, price=Decimal(price), num_in_stock=5)
    everything = Range.objects.create(name="Everything", includes_all_products=True)
    offer = ConditionalOffer.objects.create(
        name="A tenth off",
        offer_type=ConditionalOffer.VOUCHER,
        condition=Condition.objects.create(range=everything, type=Condition.COUNT, value=1),
        benefit=Benefit.objects.create(range=everything, type=Benefit.PERCENTAGE, value=10),
    )
    now, day = timezone.now(), timedelta(days=1)
    Voucher.objects.create(name="Ten", code="TEN", start_datetime=now - day, end_datetime=now + day).offers.add(offer)


def shop(client):
    """A customer's way through the store's own views, and the order's shipping. Yields the name of each step."""

    def post(view, data, *arguments):
        response = client.post(reverse(view, args=arguments), data)
        assert response.status_code == 302
        return response.url

    def add(title, quantity):
        post("basket:add", {"quantity": quantity}, Product.objects.get(title=title).pk)

    def stock():
        return list(StockRecord.objects.order_by("partner_sku").values_list("num_in_stock", "num_allocated"))

    open_the_store()
    yield "open"

    add("Dune", 2)
    add("Ulysses", 1)
    yield "fill a basket as a guest"

    client.force_login(User.objects.create_user("ada", "ada@example.com"))
    add("Emma", 1)
    add("Emma", 2)
    assert Basket.objects.filter(status=Basket.MERGED).count() == 1
    yield "log in, which merges the baskets"

    Basket.open.get().lines.get(product__title="Ulysses").delete()
    post("basket:vouchers-add", {"code": "TEN"})
    yield "drop a line and add a voucher"

    address = {"first_name": "Ada", "last_name": "King", "line1": "1 High Street", "line4": "London"}
    post("checkout:shipping-address", {**address, "postcode": "N1 9GU", "phone_number": "+442079460000"})
    assert client.get(reverse("checkout:shipping-method")).url == reverse("checkout:payment-method")
    assert post("checkout:preview", {"action": "place_order"}) == reverse("checkout:thank-you")
    order = Order.objects.get()
    assert (order.total_incl_tax, order.basket.status) == (Decimal("27.90"), Basket.SUBMITTED)
    assert stock() == [(5, 2), (5, 3), (5, None)]
    yield "check out"

    lines = list(order.lines.all())
    quantities = [line.quantity for line in lines]
    with transaction.atomic():
        handler = EventHandler()
        handler.handle_shipping_event(order, ShippingEventType.objects.create(name="Shipped"), lines, quantities)
        handler.consume_stock_allocations(order, lines, quantities)
    assert stock() == [(3, 0), (2, 0), (5, None)]
    yield "ship"

    Product.objects.get(title="Dune").delete()
    Voucher.objects.get().delete()
    assert order.lines.filter(product=None).count() == 1
    yield "withdraw a product and the voucher"


def empty_copy():
    return Copy({name: model._base_manager.all() for name, model in MODELS.items()})


def test_checkout_works_untracked(client, events):
    assert "check out" in list(shop(client))
    assert events.take() == []


def test_copy_made_from_the_events_equals_the_tables(tracked, database, client, events, schema, check):
    copy = empty_copy()
    for step in shop(client):
        assert copy.follow(events), step
    schema().assert_describes(events)
    assert check() == []


def test_checkout_reports_the_order_the_basket_and_the_stock_under_one_request(tracked, client, events):
    taken = {step: events.take() for step in shop(client)}["check out"]

    def changes(name, field):
        return [event.changes[field] for event in taken if event.name == name and event.changed(field)]

    assert changes("create order_order", "total_incl_tax") == [[None, "27.90"]]
    assert changes("update basket_basket", "status") == [["Open", "Frozen"], ["Frozen", "Submitted"]]
    assert sorted(changes("update partner_stockrecord", "num_allocated")) == [[None, 2], [None, 3]]
    (request_id,) = {event.request_id for event in taken}
    assert request_id


def test_copy_made_from_an_export_equals_the_tables(tracked, client, events, flu_command):
    assert "ship" in shop(client)
    events.take()
    flu_command("export", *(model._meta.label for model in MODELS.values()))
    assert {event.status for event in empty_copy().follow(events)} == {"replayed"}


@pytest.fixture
def storefront(database):
    yield (project := Project())
    project.remove()


def test_replicas_of_the_catalogue_take_its_events_in_any_order(tracked, configure, client, events, storefront):
    def replica(title, entity, /, **fields):
        return storefront.replica(title, {"emitter": get_settings().application_name, "entity": entity}, **fields)

    configure(DELIVERY="outbox")
    category = replica("Category", "catalogue_category", name=models.TextField())
    categories = models.ManyToManyField(category, db_constraint=False)
    product = replica("Product", "catalogue_product", title=models.TextField(), categories=categories)
    amounts = {"price": models.FloatField(), "num_allocated": models.IntegerField(null=True)}
    stock = replica("Stock", "partner_stockrecord", product=loose_key(product), **amounts)

    assert "ship" in list(shop(client))
    wanted = {"catalogue_category", "catalogue_product", "partner_stockrecord"}
    arrivals = [event for event in events.take() if event.entity_name in wanted]
    random.Random(1).shuffle(arrivals)
    for event in arrivals:
        deliver(event)
    names = "product__title", "product__categories__name", "price", "num_allocated"
    expected = {("Emma", "Novels", 4, 0), ("Ulysses", "Novels", 12.25, None)}
    assert set(stock.objects.values_list(*names)) == set(StockRecord.objects.values_list(*names)) == expected
    assert (product.objects.count(), product.categories.through.objects.count()) == (2, 2)
