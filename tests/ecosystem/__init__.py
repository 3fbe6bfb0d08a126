"""Tracking beside real third-party packages. `make ecosystem` runs each folder, a Django project, in a process of its own.

cached: django-cachalot. vectors: pgvector. blog: Wagtail. store: django-oscar. libraries: those that can share one.
"""
