"""Tracking beside real third-party packages. `make ecosystem` runs each folder, a Django project, in its own process.

blog: Wagtail. cached, cached_raw: django-cachalot. store: django-oscar. vectors: pgvector. libraries: all the others.
"""
