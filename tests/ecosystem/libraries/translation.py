from modeltranslation.translator import translator

from tests.ecosystem.libraries.models import Notice

translator.register(Notice, fields=["title", "memo", "draft", "secret_hint", "door_token"])
