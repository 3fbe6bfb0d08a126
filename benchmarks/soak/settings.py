import json
import os

import pymysql

pymysql.install_as_MySQLdb()

SECRET_KEY = "only-for-the-soak"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS, DATABASES, FLU = json.loads(os.environ["FLU_SOAK_SETTINGS"])
