"""Fails when a new Django changes a private method that the hooks stand in for."""

import inspect

import django
import pytest
from django.db.models import QuerySet

from flu_django.capture.hooks import HOOKS

PARAMETERS = {
    "Model._save_parents": "cls using update_fields force_insert updated_parents",
    "Model._save_table": "raw cls force_insert force_update using update_fields",
    "Model._do_insert": "manager using fields returning_fields raw",
    "Model._do_update": "base_qs using pk_val values update_fields forced_update"
    + " returning_fields" * (django.VERSION >= (6, 0)),
    "QuerySet.update": "kwargs",
    "UpdateQuery.update_batch": "pk_list values using",
    "QuerySet._batched_insert": "objs fields batch_size on_conflict update_fields unique_fields",
    "Collector._has_signal_listeners": "model",
    "Collector.delete": "",
    "DeleteQuery.delete_batch": "pk_list using",
    "DeserializedObject.save": "save_m2m using kwargs",
}


@pytest.mark.parametrize(("owner", "name"), [hook[:2] for hook in HOOKS])
def test_wrapped_method_has_the_parameters_that_its_hook_expects(owner, name):
    parameters = list(inspect.signature(getattr(owner, name)).parameters)
    assert parameters[1:] == PARAMETERS[f"{owner.__name__}.{name}"].split()


def test_templates_still_cannot_call_update():
    assert QuerySet.update.alters_data
