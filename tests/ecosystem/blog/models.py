from django.db import models
from modelcluster.contrib.taggit import ClusterTaggableManager
from modelcluster.fields import ParentalKey, ParentalManyToManyField
from taggit.models import TaggedItemBase
from wagtail import blocks
from wagtail.fields import StreamField
from wagtail.models import Page


class Category(models.Model):
    pass


class BlogPageTag(TaggedItemBase):
    content_object = ParentalKey("BlogPage", on_delete=models.CASCADE, related_name="tagged_items")


class BlogPage(Page):
    intro = models.TextField(blank=True)
    body = StreamField([("heading", blocks.CharBlock())], blank=True)
    categories = ParentalManyToManyField(Category, blank=True)
    tags = ClusterTaggableManager(through=BlogPageTag, blank=True)
