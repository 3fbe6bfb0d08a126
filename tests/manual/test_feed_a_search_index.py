import pytest

from tests.manual.pages import Page
from tests.support.waiting import wait_until

PAGE = Page("how-to/feed-a-search-index.md")


@pytest.mark.soak
def test_search_index_is_filled_by_an_export_and_follows_the_table(make_project):
    blog = make_project(PAGE, queues=["search"])

    def found(word):
        return blog.sql("SELECT count(*) FROM blog_searchentry WHERE words @@ to_tsquery('english', %s)", word)[0][0]

    blog.migrate()
    blog.sql("INSERT INTO blog_article (title, text) SELECT '', 'Spices flow' FROM generate_series(1, 500)")
    blog.run("flu declare").finish()
    blog.run("flu export").finish()
    blog.run("flu consume")
    wait_until(lambda: found("spice") == 500)
    blog.python("Article.objects.filter(pk__lte=100).update(text='Worms')\nArticle.objects.filter(pk__gt=450).delete()")
    wait_until(lambda: (found("spice"), found("worm")) == (350, 100))
    assert blog.python(PAGE.block("SearchQuery("), "print(found.count())") == "350\n"
