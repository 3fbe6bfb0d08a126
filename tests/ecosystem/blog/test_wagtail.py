import pytest
from django.core.cache import cache
from wagtail.models import Locale, Page, Site

from tests.ecosystem.blog.models import BlogPage, Category
from tests.ecosystem.copies import Copy


@pytest.fixture(autouse=True)
def locale(database, events):
    cache.clear()  # Wagtail keeps the sites' paths there.
    Locale.objects.create(language_code="en")


def edit_a_blog():
    """What editors do, with a pause after each step. Yields its name."""
    root = Page.add_root(instance=Page(title="Root", slug="root"))
    Site.objects.create(hostname="testserver", root_page=root, is_default_site=True)
    news, archive = (root.add_child(instance=Page(title=slug, slug=slug)) for slug in ("news", "archive"))
    first, second = Category.objects.create(), Category.objects.create()
    yield "set up"

    post = BlogPage(title="Hello", slug="hello", live=False, body=[("heading", "Hi")], categories=[first])
    post.tags.add("red", "green")
    news.add_child(instance=post)
    post.add_child(instance=BlogPage(title="Reply", slug="reply"))
    yield "create"

    post.title, post.intro, post.body, post.categories = "Hello again", "News", [("heading", "Ho")], [second]
    post.tags.set(["green", "blue"])
    revision = post.save_revision()
    assert BlogPage.objects.get(pk=post.pk).title == "Hello"
    yield "draft"

    revision.publish()
    post = BlogPage.objects.live().get(title="Hello again")
    assert (sorted(post.tags.names()), list(post.categories.all())) == (["blue", "green"], [second])
    yield "publish"

    Page.objects.get(pk=post.pk).move(Page.objects.get(pk=archive.pk), pos="last-child")
    assert Page.objects.get(slug="reply").url == "/archive/hello/reply/"
    yield "move"

    duplicate = BlogPage.objects.get(pk=post.pk).copy(to=Page.objects.get(pk=news.pk), recursive=True)
    assert BlogPage.objects.count() == 4
    yield "copy"

    Page.objects.get(pk=duplicate.pk).unpublish()
    yield "unpublish"

    BlogPage.objects.get(pk=post.pk).delete()
    yield "delete"

    Page.objects.get(pk=news.pk).delete()
    assert [page.slug for page in Page.objects.all()] == ["root", "archive"]
    assert not any(Page.find_problems())
    yield "delete the parent"


def edit_until(last):
    assert last in edit_a_blog()


def by_most_derived_model():
    return Copy({"page": Page.objects.filter(blogpage=None), "blog_page": BlogPage.objects.all()})


def test_editing_works_untracked(configure, events):
    configure(MODELS={})
    edit_until("delete the parent")
    assert events.take() == []


def test_blog_page_has_one_name_for_life(events):
    edit_until("set up")
    events.take()
    post = Page.objects.get(slug="root").add_child(instance=BlogPage(title="Hello", slug="hello", live=False))

    def names():
        return {event.name for event in events.take() if event.key == f"page:{post.pk}"}

    assert names() == {"create blog_page"}
    post.save_revision().publish()
    assert names() == {"update blog_page"}
    Page.objects.get(pk=post.pk).move(Page.objects.get(slug="news"), pos="last-child")
    assert names() == {"update blog_page"}
    Page.objects.get(pk=post.pk).delete()
    assert names() == {"update blog_page", "destroy blog_page"}  # Django first clears its keys to its revisions.


def test_copy_made_from_the_events_equals_the_tables(database, events, schema, check):
    copy = by_most_derived_model()
    for step in edit_a_blog():
        assert copy.follow(events), step
    schema().assert_describes(events)
    assert check() == []


def test_export_of_page_gives_each_row_its_own_name(events, flu_command):
    edit_until("move")
    events.take()
    flu_command("export", "wagtailcore.Page")
    names = [event.name for event in by_most_derived_model().follow(events)]
    assert sorted(names) == ["create blog_page"] * 2 + ["create page"] * 3


def test_without_inherit_every_row_is_a_page(database, events, track, schema, check):
    track(Page, inherit=False)
    copy = Copy({"page": Page.objects.all()})
    for step in edit_a_blog():
        assert copy.follow(events), step
    described = schema()
    assert described.payloads.keys() == {"page.create", "page.update", "page.destroy"}
    described.assert_describes(events)
    assert check() == []


def test_without_inherit_the_export_is_of_pages(events, track, flu_command):
    track(Page, inherit=False)
    edit_until("move")
    events.take()
    flu_command("export", "wagtailcore.Page")
    assert [event.name for event in Copy({"page": Page.objects.all()}).follow(events)] == ["create page"] * 5
