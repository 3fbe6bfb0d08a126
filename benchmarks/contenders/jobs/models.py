from django.db import models


class Effect(models.Model):
    number = models.IntegerField()
    # When its handler began, in seconds since the epoch.
    began = models.FloatField()
