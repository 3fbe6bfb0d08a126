"""The page on deploys, with an old consumer at work while each step is taken."""

import pytest

from tests.manual.pages import Page
from tests.support.waiting import wait_until

PAGE = Page("how-to/deploy.md")
ACCOUNTS = """from django.db import models
import flu_django as flu
@flu.track
class Invoice(models.Model): ...
class Account(models.Model):
    invoice_id = models.IntegerField()
"""
SECOND_HANDLER = """
@flu.subscribe("billing", name="create invoice")
def greet(event):
    print("Greeted", event.entity_id)
"""
(REPLICA,) = PAGE.files("storefront").values()
DECORATOR = '@flu.replica("catalogue", emitter="shop")\n'
SOURCE = REPLICA.replace(DECORATOR, "@flu.track\n")
STOCK = "    " + PAGE.block("stock = models.IntegerField(null=True)\n")


def replace(project, consumer):
    consumer.terminate()
    consumer.finish()
    return project.manage("flu", "consume")


@pytest.mark.soak
def test_handler_is_added_and_removed(make_project):
    def accounts():
        return [invoice for (invoice,) in shop.sql("SELECT invoice_id FROM accounts_account ORDER BY 1")]

    first = PAGE.files("accounts")
    shop = make_project(PAGE, files={**first, "accounts/models.py": ACCOUNTS}, queues=["billing"])
    shop.migrate()
    consumer = shop.manage("flu", "consume")
    wait_until(lambda: shop.sql("SELECT 1 FROM flu_django_queuebinding"))

    shop.write({path: code + PAGE.block("close_account") + SECOND_HANDLER for path, code in first.items()})
    shop.run("manage.py migrate").finish()
    assert "with 2 bindings" in shop.run("manage.py flu declare").finish()
    shop.python("Invoice.objects.create(pk=1).delete()")
    wait_until(lambda: shop.sql("SELECT 1 FROM flu_django_deferredevent"))
    assert ("destroy invoice" in shop.run("deferred list").finish(), accounts()) == (True, [1])
    consumer = replace(shop, consumer)
    shop.python("Invoice.objects.create(pk=2)")
    wait_until(lambda: accounts() == [2])
    consumer.wait_for_output("Greeted 2")
    assert "Greeted 1" not in consumer.output

    shop.write(first)
    replace(shop, consumer)
    assert "Unbound" in shop.run("--prune").finish()
    shop.python("Invoice.objects.get(pk=2).delete()\nInvoice.objects.create(pk=3)")
    wait_until(lambda: accounts() == [2, 3])
    assert "Nothing needs an operator." in shop.run("flu status").finish()


class Services:
    """The source, and the replica with its consumer."""

    def __init__(self, make_project, source, replica):
        queues = ["catalogue"]
        self.shop = make_project(PAGE, files={"shop/models.py": source}, queues=queues)
        self.storefront = make_project(PAGE, "storefront", files={"storefront/models.py": replica}, queues=queues)
        self.shop.migrate()
        self.storefront.migrate()
        self.storefront.run("manage.py flu declare").finish()
        self.consumer = self.storefront.manage("flu", "consume")

    def migrate(self, project, code):
        """Says yes when Django asks whether a field was renamed."""
        project.write({f"{project.folder.name}/models.py": code})
        project.python(
            """
            import builtins
            from django.core.management import call_command
            builtins.input = lambda: "y"
            call_command("makemigrations")
            call_command("migrate")
            """
        )

    def migrate_by_hand(self, operations):
        last = max(path.stem for path in self.storefront.folder.glob("storefront/migrations/0*.py"))
        code = "from django.db import migrations, models\n" + PAGE.block(operations)
        code += "class Migration(migrations.Migration):\n"
        code += f"    dependencies, operations = [('storefront', {last!r})], operations\n"
        self.storefront.write({f"storefront/migrations/{int(last[:4]) + 1:04}_by_hand.py": code})
        self.storefront.run("manage.py migrate").finish()

    def replace_consumer(self):
        self.consumer = replace(self.storefront, self.consumer)

    def expect(self, column, values):
        query = f"SELECT {column} FROM storefront_product ORDER BY id"
        wait_until(lambda: [value for (value,) in self.storefront.sql(query)] == values)
        assert not self.storefront.sql("SELECT error FROM flu_django_parkedevent")


@pytest.mark.soak
@pytest.mark.parametrize("stock", [STOCK, STOCK.replace("null=True", "db_default=0")], ids=["null", "db_default"])
def test_field_is_added_and_widened(make_project, stock):
    both = Services(make_project, SOURCE, REPLICA)
    both.migrate(both.shop, SOURCE + STOCK)
    both.shop.python("Product.objects.create(name='Tea', price=2, stock=5)")
    both.expect("name", ["Tea"])
    both.migrate(both.storefront, (REPLICA + stock).replace("200", "300"))
    both.shop.python("Product.objects.create(name='Jam', price=3, stock=6)")
    both.expect("name", ["Tea", "Jam"])
    both.replace_consumer()
    both.shop.run("--repair").finish()
    both.expect("stock", [5, 6])

    both.migrate(both.shop, (SOURCE + STOCK).replace("200", "300"))
    both.shop.python("Product.objects.update(name='x' * 300)")
    both.expect("length(name)", [300, 300])


@pytest.mark.soak
def test_field_is_renamed_on_each_side(make_project):
    source, replica = SOURCE + STOCK, REPLICA + STOCK
    both = Services(make_project, source, replica.replace(DECORATOR, PAGE.block('["name", "title"]')))
    both.shop.python("Product.objects.create(name='Tea', price=2)")
    both.migrate(both.shop, source.replace("name =", "title ="))
    both.shop.python("Product.objects.create(title='Jam', price=3)")
    both.expect("name", ["Tea", "Jam"])

    both.storefront.write({"storefront/models.py": replica.replace(DECORATOR, PAGE.block('{"name": "title"}'))})
    both.replace_consumer()
    both.shop.python("Product.objects.filter(title='Tea').update(title='Chai')")
    both.expect("name", ["Chai", "Jam"])

    both.migrate(both.storefront, REPLICA.partition(DECORATOR)[0] + PAGE.block("db_column"))
    both.shop.python("Product.objects.create(title='Oil', price=4)")
    both.expect("name", ["Chai", "Jam", "Oil"])
    both.replace_consumer()
    both.shop.python("Product.objects.filter(title='Jam').update(title='Honey')")
    both.expect("name", ["Chai", "Honey", "Oil"])
    both.shop.run("manage.py flu verify shop.Product --queue catalogue").finish()


@pytest.mark.soak
def test_field_is_removed(make_project):
    def without_price(code):
        return "".join(line for line in code.splitlines(keepends=True) if "price" not in line)

    both = Services(make_project, SOURCE, REPLICA)
    both.shop.python("Product.objects.create(name='Tea', price=2)")
    both.expect("price", [2])
    both.storefront.write({"storefront/models.py": without_price(REPLICA)})
    both.migrate_by_hand("RemoveField")
    both.shop.python("Product.objects.create(name='Jam', price=3)")
    both.expect("price", [2, 3])
    both.replace_consumer()
    both.shop.python("Product.objects.create(name='Oil', price=4)")
    both.expect("price", [2, 3, None])

    both.migrate_by_hand("DROP COLUMN")
    both.storefront.manage("makemigrations", "--check").finish()
    both.shop.python("Product.objects.filter(name='Tea').update(name='Chai', price=5)")
    both.migrate(both.shop, without_price(SOURCE))
    both.shop.python("Product.objects.create(name='Salt')")
    both.expect("name", ["Chai", "Jam", "Oil", "Salt"])
