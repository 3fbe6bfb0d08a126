"""The body of the function that records each row of a tracked table as it is inserted, updated or deleted.

It names the columns, which is far cheaper than converting whole rows, and keeps it from reading an excluded one. Only
a trigger's definition can block an ALTER TABLE, not a function's body. Should a column be gone or have another type,
the same expressions are evaluated anew for the row, with null for whatever is missing.
"""

from collections.abc import Iterable

from flu_django.capture.triggers import records
from flu_django.capture.triggers.catalog import Table
from flu_django.capture.triggers.layouts import Layout, Slot
from flu_django.capture.triggers.records import array_sql, entry_sql, identifier, joined_sql, literal, record_sql


def rows_body(layout: Layout, table: Table, outbox: str, mute_marks: Iterable[str]) -> str:
    keys = [slot for slot in layout.slots if "pk" in slot.roles]
    changed = array_sql(map(_differs, layout.slots))
    create, destroy = _whole(records.CREATE, layout, "new"), _whole(records.DESTROY, layout, "old")
    update = joined_sql(f"'{records.UPDATE}'", _difference(layout, "old"), _difference(layout, "new"))
    deliberate = [slot for slot in layout.slots if "tracked" in slot.roles and not slot.automatic]
    # The first condition that holds decides. A new key makes another entity.
    cases = [
        ("own.action = 'INSERT'", f"ARRAY[{create}]"),
        ("own.action = 'DELETE'", f"ARRAY[{destroy}]"),
        (_any_changed(layout, keys), f"ARRAY[{destroy}, {create}]"),
        (_any_changed(layout, deliberate), f"ARRAY[{update}]"),
    ]
    # As statements, since PostgreSQL sets up each whole expression that it meets, once in every transaction.
    branches = "\n        ELS".join(f"IF {condition} THEN changes := {changes};" for condition, changes in cases)
    choice = "\n        ".join(f"WHEN {condition} THEN {changes}" for condition, changes in cases)
    key_columns = [slot.column for slot in keys]
    return f"""\
<<own>> DECLARE
{records.DECLARATIONS}
    action text := TG_OP;
    changed boolean[];
    padding text;
    moved record;
BEGIN
{records.READ_COMMENT}
    IF {records.is_muted_sql(mute_marks)} THEN
        RETURN NULL;
    END IF;
{"" if table.partitioned_by <= set(key_columns) else _join_moves(table, key_columns)}
    BEGIN
        IF action = 'UPDATE' THEN changed := {changed};
        END IF;
        {branches}
        END IF;
    EXCEPTION WHEN undefined_column OR datatype_mismatch OR cannot_coerce THEN
        SELECT coalesce(string_agg((slot - 1)::text, ','), ''), string_agg(format(', NULL::text AS %I', name), '')
        INTO missing, padding
        FROM unnest({array_sql(literal(slot.column) for slot in layout.slots)}) WITH ORDINALITY AS slots(name, slot)
        WHERE NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = TG_RELID AND attname = name);
        EXECUTE concat($sql$SELECT CASE {choice} END$sql$,
        ' FROM (SELECT ($1).*', padding, ') AS old, (SELECT ($2).*', padding, ') AS new,',
        $sql$ LATERAL (SELECT $3 AS action, {changed} AS changed) AS own$sql$)
        INTO changes USING OLD, NEW, action;
    END;
{records.store_sql(outbox, layout)}
    RETURN NULL;
END"""


def _value(row: str, slot: Slot) -> str:
    return f"{row}.{identifier(slot.column)}"


def _differs(slot: Slot) -> str:
    """By its bytes, since some types have no equality, and some collations ignore case."""
    if "tracked" not in slot.roles and "pk" not in slot.roles:
        return "false"
    return f"record_image_ne(ROW({_value('old', slot)}), ROW({_value('new', slot)}))"


def _changed(position: int) -> str:
    return f"own.changed[{position + 1}]"


def _any_changed(layout: Layout, slots: list[Slot]) -> str:
    return " OR ".join(_changed(layout.slots.index(slot)) for slot in slots) or "false"


def _whole(action: str, layout: Layout, row: str) -> str:
    entries = [
        entry_sql(position, slot, _value(row, slot))
        for position, slot in enumerate(layout.slots)
        if slot.is_context or action == records.CREATE
    ]
    return joined_sql(f"'{action}'", record_sql(entries))


def _difference(layout: Layout, row: str) -> str:
    entries = []
    for position, slot in enumerate(layout.slots):
        entry = entry_sql(position, slot, _value(row, slot), f"{_changed(position)}::int" if row == "new" else "0")
        entries.append(entry if slot.is_context else f"CASE WHEN {_changed(position)} THEN {entry} END")
    return record_sql(entries)


def _join_moves(table: Table, keys: list[str]) -> str:
    """PostgreSQL fires a delete and then an insert for an update that moves a row to another partition.

    By the time of the delete the row is in its new place, so that is recorded as the update, and the insert is passed.
    """

    def note(row: str) -> str:
        return f"concat(stamp, {literal(table.sql)}, ROW({', '.join(f'{row}.{identifier(key)}' for key in keys)}))"

    is_same = " AND ".join(
        f"same.{identifier(key)} {table.columns[key].equals_sql} ($1).{identifier(key)}" for key in keys
    )
    return f"""\
    BEGIN
        IF action = 'DELETE' THEN
            EXECUTE $sql$SELECT (same.*)::{table.sql} AS same FROM {table.sql} AS same
            WHERE {is_same}$sql$ INTO moved USING OLD;
            IF num_nonnulls(moved.same) = 1 THEN
                PERFORM set_config('flu.moved', {note("old")}, true);
                NEW := moved.same;
                action := 'UPDATE';
            END IF;
        ELSIF action = 'INSERT' AND current_setting('flu.moved', true) = {note("new")} THEN
            PERFORM set_config('flu.moved', '', true);
            RETURN NULL;
        END IF;
    EXCEPTION WHEN syntax_error_or_access_rule_violation THEN
        NULL; -- The table or its key has been renamed. A destroy and a create are true as well.
    END;"""
