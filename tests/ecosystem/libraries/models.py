import pgtrigger
import reversion
from django.db import models
from encrypted_fields import fields as fernet
from encrypted_model_fields import fields as encrypted
from taggit.managers import TaggableManager
from taggit.models import TaggedItemBase

import flu_django as flu


@flu.track
class Account(models.Model):
    active = models.BooleanField(default=True)

    class Meta:
        required_db_vendor = "postgresql"
        triggers = [pgtrigger.SoftDelete(name="keep", field="active")]


@flu.track
class Invoice(models.Model):
    number = models.TextField()
    status = models.TextField(default="draft")
    version = models.IntegerField(default=0)

    class Meta:
        required_db_vendor = "postgresql"
        triggers = [
            pgtrigger.Protect(name="protect", operation=pgtrigger.Delete, condition=pgtrigger.Q(old__status="sent")),
            pgtrigger.ReadOnly(name="read_only", fields=["number"]),
            pgtrigger.FSM(name="states", field="status", transitions=[("draft", "sent"), ("draft", "void")]),
            pgtrigger.Trigger(
                name="capitals",
                when=pgtrigger.Before,
                operation=pgtrigger.Insert,
                func="NEW.number = upper(NEW.number); RETURN NEW;",
            ),
            pgtrigger.Trigger(
                name="count",
                when=pgtrigger.Before,
                operation=pgtrigger.Update,
                condition=pgtrigger.AnyChange(),
                func="NEW.version = OLD.version + 1; RETURN NEW;",
            ),
            pgtrigger.Trigger(
                name="leave_void",
                when=pgtrigger.Before,
                operation=pgtrigger.Update,
                condition=pgtrigger.Q(old__status="void"),
                func="RETURN NULL;",
            ),
        ]


class Topic(models.Model):
    pass


@flu.track
@reversion.register
class Article(models.Model):
    title = models.CharField(max_length=50)
    topics = models.ManyToManyField(Topic)


@reversion.register(follow=["article_ptr"])
class Review(Article):
    stars = models.IntegerField()


@flu.track
class Photo(models.Model):
    tags = TaggableManager()


@flu.track
class Video(models.Model):
    tags = TaggableManager()


class RecipeTag(TaggedItemBase):
    content_object = models.ForeignKey("Recipe", models.CASCADE)


@flu.track
class Recipe(models.Model):
    tags = TaggableManager(through=RecipeTag)


@flu.track
class Patient(models.Model):
    ward = models.IntegerField(default=1)
    diagnosis = fernet.EncryptedTextField(null=True)
    born = fernet.EncryptedDateField(null=True)
    allergies = fernet.EncryptedJSONField(default=dict)


@flu.track
class Client(models.Model):
    ward = models.IntegerField(default=1)
    diagnosis = encrypted.EncryptedTextField(null=True)
    born = encrypted.EncryptedDateField(null=True)


@flu.track(mask=["memo"], exclude=["draft"])
class Notice(models.Model):
    title = models.TextField(default="")
    memo = models.TextField(default="")
    draft = models.TextField(default="")
    # Named like a translation, but none.
    memo_count = models.IntegerField(default=0)
    # Both are masked for their names. The names of the first one's translations would be too.
    secret_hint = models.TextField(default="")
    door_token = models.TextField(default="")
