import pytest

from tests.manual.pages import Page
from tests.support.waiting import wait_until

PAGE = Page("how-to/keep-a-copy.md")
VERIFY = "manage.py flu verify shop.Product --queue catalogue"
EXISTING_ROWS = """
with flu.muted():
    Tag.objects.bulk_create([Tag(pk=1, label="new"), Tag(pk=2, label="sale")])
    Product.objects.bulk_create(Product(pk=pk, title=f"Product {pk}", price=5) for pk in range(1, 1201))
    Product.objects.get(pk=18).tags.add(1)
"""
STARTUP = """
from django.apps import AppConfig

class Config(AppConfig):
    name = "storefront"

    def ready(self):
        from storefront import signals
"""


@pytest.fixture
def projects(make_project, tmp_path):
    """The source with its existing rows, and the replica with its consumer."""
    cache = {"BACKEND": "django.core.cache.backends.filebased.FileBasedCache", "LOCATION": str(tmp_path / "cache")}
    files = {"storefront/apps.py": STARTUP, "settings.py": f"CACHES = {{'default': {cache}}}\n"}
    shop = make_project(PAGE, files=PAGE.files("shop/", "settings.py"), queues=["catalogue"])
    storefront = make_project(PAGE, "storefront", files=PAGE.files("storefront/") | files, queues=["catalogue"])
    shop.migrate()
    shop.python(EXISTING_ROWS)
    storefront.run("makemigrations").finish()
    storefront.run("manage.py migrate").finish()
    storefront.run("flu consume").wait_for_output("catalogue")
    return shop, storefront


def assert_prints(project, command, code=0):
    assert project.report(command, code) == PAGE.output(command)


@pytest.mark.soak
def test_replica_is_filled_verified_and_repaired(projects):
    shop, storefront = projects
    assert_prints(shop, "flu export")
    assert_prints(shop, "flu verify shop.Tag")
    storefront.sql("INSERT INTO storefront_product (id, name, price, views) VALUES (1207, 'Stray', 1, 0)")
    storefront.sql("UPDATE storefront_product SET price = 6, views = 3 WHERE id = 18")
    storefront.sql("DELETE FROM storefront_product_tags")
    storefront.sql("DELETE FROM storefront_product WHERE id = 40")
    assert_prints(shop, VERIFY, code=1)
    assert_prints(shop, "--repair")
    rows = storefront.sql("SELECT id, price, views FROM storefront_product WHERE id IN (18, 40, 1207) ORDER BY id")
    assert rows == [(18, 5, 3), (40, 5, 0)]
    assert storefront.sql("SELECT product_id, tag_id FROM storefront_product_tags") == [(18, 1)]


@pytest.mark.soak
def test_replica_follows_changes_and_its_signal_clears_the_cache(projects, tmp_path):
    shop, storefront = projects
    storefront.python("from django.core.cache import cache", "cache.set('product-page-2001', 'stale')")
    assert len(list((tmp_path / "cache").iterdir())) == 1
    shop.python(
        """
        for pk in (2001, 2002):
            Product.objects.create(pk=pk, title="Dune", price="9.50").tags.add(2)
        Product.objects.filter(pk=2002).delete()
        Product.objects.filter(pk=2001).update(title="Dune Messiah")
        """
    )
    wait_until(lambda: storefront.sql("SELECT id, name FROM storefront_product") == [(2001, "Dune Messiah")])
    assert storefront.sql("SELECT product_id, tag_id FROM storefront_product_tags") == [(2001, 2)]
    wait_until(lambda: not list((tmp_path / "cache").iterdir()))
