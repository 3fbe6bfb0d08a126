"""Settings for trying the shop on one's own machine. Not for production."""

import os
from pathlib import Path

DATA_DIR = Path(os.environ.get("SHOP_DATA_DIR") or Path(__file__).resolve().parent.parent / ".demo")
DATA_DIR.mkdir(parents=True, exist_ok=True)

SECRET_KEY = "only-for-the-example-shop"
DEBUG = True
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
ROOT_URLCONF = "testproject.urls"
STATIC_URL = "static/"
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "flu_django",
    "testproject.shop",
    "testproject.reports",
    "testproject.storefront",
]

MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "flu_django.middleware.FluMiddleware",
]

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    },
]

DATABASES = {
    alias: {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": DATA_DIR / file,
        "OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 20},
    }
    for alias, file in {"default": "shop.sqlite3", "storefront": "storefront.sqlite3"}.items()
}
DATABASE_ROUTERS = ["testproject.storefront.router.StorefrontRouter"]

FLU = {
    "APPLICATION_NAME": "shop",
    "EXCHANGE": os.environ.get("FLU_EXCHANGE") or "events",
    "DELIVERY": os.environ.get("FLU_DELIVERY") or "direct",
    "MODELS": {"shop.Tag": {}},  # The same as @flu.track on the model.
    "REQUEST_METADATA": "testproject.shop.views.describe_visitor",
    "HISTORY_DAYS": 30,
    "SHUTDOWN_TIMEOUT": 3,  # A broker that hangs must not keep Ctrl-C waiting.
}
# Without this key, the queues are rows in the shop's own database.
if url := os.environ.get("FLU_BROKER_URL"):
    FLU["BROKER_URL"] = url

# Without a broker of its own, Celery runs each task where it is enqueued.
CELERY_BROKER_URL = os.environ.get("CELERY_BROKER_URL") or "memory://"
CELERY_TASK_ALWAYS_EAGER = CELERY_BROKER_URL == "memory://"
