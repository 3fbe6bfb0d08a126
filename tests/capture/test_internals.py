"""Fails when a new Django changes a private method that the hooks wrap."""

import inspect

import pytest
from django.db.models import Model

from flu_django.capture.orm.hooks import HOOKS

PARAMETERS = {
    "get_compiler": "using connection elide_empty",
    "save_base": "raw force_insert force_update using update_fields",
    "_save_table": "raw cls force_insert force_update using update_fields",
    "delete": "",
    "apply": "project_state schema_editor collect_sql",
    "unapply": "project_state schema_editor collect_sql",
    "apply_migration": "state migration fake fake_initial",
    "unapply_migration": "state migration fake",
    "handle": "kwargs",  # All that its decorator shows.
    "loaddata": "fixture_labels",
    "deserialize_db_from_string": "data",
    "destroy_test_db": "old_database_name verbosity keepdb suffix",
}


@pytest.mark.parametrize(("owner", "name"), [hook[:2] for hook in HOOKS])
def test_wrapped_method_has_the_parameters_that_its_hook_expects(owner, name):
    parameters = list(inspect.signature(getattr(owner, name)).parameters)
    assert parameters[1:] == PARAMETERS[name].split()


def test_templates_still_cannot_call_save_base():
    assert Model.save_base.alters_data
