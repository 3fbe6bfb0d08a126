"""The body of the function that records what a statement did to the links in a through table.

It runs once for a statement, so that an owner has one event. Its queries go through EXECUTE: a kept plan that was made
for a few rows can take minutes over many.
"""

from collections.abc import Iterable
from typing import NamedTuple

from django.db.models import Model

from flu_django.capture.build.relations import Relation
from flu_django.capture.meta import AnyField, concrete
from flu_django.capture.triggers import records
from flu_django.capture.triggers.catalog import Table
from flu_django.capture.triggers.layouts import Layout, Slot
from flu_django.capture.triggers.records import entry_sql, identifier, joined_sql, literal, record_sql

# By action: the transition tables, and what a row in each adds to a link.
TRANSITIONS = {"INSERT": {"NEW": 1}, "UPDATE": {"OLD": -1, "NEW": 1}, "DELETE": {"OLD": -1}}


class LinkField(NamedTuple):
    """One of the many-to-many fields that keep their links in the table."""

    relation: Relation
    layout: Layout
    owner: Table
    mute_marks: list[str]


def links_body(fields: Iterable[LinkField], through: Table, content_types: Table | None, outbox: str) -> str:
    blocks = "\n".join(_block(_Query(field, through, content_types), field, outbox) for field in fields)
    return f"DECLARE\n{records.DECLARATIONS}\nBEGIN\n{records.READ_COMMENT}\n{blocks}\n    RETURN NULL;\nEND"


def _block(query: "_Query", field: LinkField, outbox: str) -> str:
    """The rows are stored outside the guard, which would otherwise spend a subtransaction's id on each statement."""
    sources = "".join(f"\n        WHEN '{action}' THEN $sql${query.links(action)}$sql$" for action in TRANSITIONS)
    return f"""\
    IF NOT ({records.is_muted_sql(field.mute_marks)}) THEN
    BEGIN
        EXECUTE 'WITH links AS (' || CASE TG_OP{sources}
        END || $sql$)
        {query.changes()}$sql$ INTO changes;
    EXCEPTION WHEN syntax_error_or_access_rule_violation OR data_exception THEN
        changes := ARRAY[{joined_sql(literal(records.UNREAD_LINKS), "SQLSTATE")}];
    END;
{records.store_sql(outbox, field.layout)}
    END IF;"""


class _Query:
    def __init__(self, field: LinkField, through: Table, content_types: Table | None) -> None:
        self._relation, self._layout, self._owner = field.relation, field.layout, field.owner
        self._through = through
        self._owner_key = field.owner.column_of(field.relation.owner_key) or ""
        self._condition, self._cast = "true", ""
        if field.relation.content_type and content_types:
            names = ", ".join(map(_content_type, _with_proxies(concrete(field.relation.field.model))))
            kinds = f"SELECT id FROM {content_types.sql} WHERE (app_label, model) IN ({names})"
            self._condition = f"{self._end(field.relation.content_type)} IN ({kinds})"
            self._cast = f"::text::{field.owner.columns[self._owner_key].sql}"

    def links(self, action: str) -> str:
        ends = f"{self._end(self._relation.source)} AS source, {self._end(self._relation.target)} AS target"
        return " UNION ALL ".join(
            f"SELECT {ends}, {gain} AS gain FROM flu_{side.lower()} AS link WHERE {self._condition}"
            for side, gain in TRANSITIONS[action].items()
        )

    def changes(self) -> str:
        """An owner that is gone has had its destroy event, after which no update may come."""
        layout, key = self._layout, f"owner.{identifier(self._owner_key)}"
        equals = self._owner.columns[self._owner_key].equals_sql
        assert layout.link
        link = "CASE WHEN gain > 0 THEN '+' ELSE '-' END || " + record_sql([entry_sql(0, layout.link, "target")])
        owner = record_sql(entry_sql(position, slot, self._value(slot)) for position, slot in enumerate(layout.slots))
        action = f"CASE WHEN {key} IS NULL THEN '{records.EARLY_LINKS}' ELSE '{records.LINKS}' END"
        return f"""SELECT array_agg({joined_sql(action, owner, "moved.listed")} ORDER BY moved.source) FROM (
            SELECT source{self._cast} AS source, max(gain) AS gain,
                string_agg({link}, {literal(records.SEPARATOR)} ORDER BY target) AS listed
            FROM (
                SELECT source, target, sum(gain) AS gain FROM links WHERE num_nulls(source, target) = 0 GROUP BY 1, 2
            ) AS net
            WHERE gain <> 0{self._is_first_or_last()} GROUP BY 1
        ) AS moved LEFT JOIN {self._owner.sql} AS owner ON {key} {equals} moved.source
        WHERE {key} IS NOT NULL OR moved.gain > 0"""

    def _is_first_or_last(self) -> str:
        """A link that can have two rows is made by the first and lost with the last."""
        relation = self._relation
        if not relation.may_repeat:
            return ""
        is_same = f"{self._is(relation.source, 'net.source')} AND {self._is(relation.target, 'net.target')}"
        rows = f"SELECT count(*) FROM {self._through.sql} AS link WHERE {is_same} AND {self._condition}"
        return f" AND greatest(gain, 0) = ({rows})"

    def _is(self, field: AnyField, value: str) -> str:
        return f"{self._end(field)} {self._through.columns[self._through.column_of(field) or ''].equals_sql} {value}"

    def _end(self, field: AnyField) -> str:
        return f"link.{identifier(self._through.column_of(field) or '')}"

    def _value(self, slot: Slot) -> str:
        own = f"owner.{identifier(slot.column)}"
        return f"coalesce({own}, moved.source)" if slot.column == self._owner_key else own


def _with_proxies(model: type[Model]) -> list[type[Model]]:
    return [each for each in model._meta.apps.get_models() if issubclass(each, model)]


def _content_type(model: type[Model]) -> str:
    return f"({literal(model._meta.app_label)}, {literal(model._meta.model_name or '')})"
