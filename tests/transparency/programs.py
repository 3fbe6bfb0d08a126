"""Random ORM programs, and the comparison of one on tracked models with itself on untracked ones."""

import contextlib
import itertools
import random
from collections import Counter

from django.db import Error, transaction
from django.db.models import Exists, F, Max, Model, OuterRef, Q, Subquery
from django.db.models.functions import Coalesce

from tests.transparency import schemas, sessions, twins
from tests.transparency.copies import Copy, rows_of

KEYS = range(1, 9)
FOLDERS = range(1, 5)
TAGS = range(1, 5)
STATUSES = ["draft", "draft", "final", "sealed"]


class Abort(Exception):
    pass


def _plain(value):
    """A return value, without what differs between twins."""
    if isinstance(value, Model):
        fields = {field.attname: repr(vars(value).get(field.attname)) for field in value._meta.concrete_fields}
        return {**fields, "adding": value._state.adding, "db": value._state.db}
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value


class Program:
    """Random writes to a handful of rows. Each public method is one of them."""

    def __init__(self, library, connection, seed):
        self._Paper, self._Folder, self._Tag = library.Paper, library.Folder, library.Tag
        self._papers = library.Paper.objects
        self._connection = connection
        self._random = random.Random(seed)
        self._own_keys = itertools.count(101)
        self._deck = []
        self._stale = []

    def _writes(self):
        return [name for kind in type(self).__mro__ for name in vars(kind) if not name.startswith("_")]

    def _pick(self, *choices):
        return self._random.choice(choices)

    def _number(self):
        return self._random.randrange(3)

    def _key(self):
        return self._pick(*KEYS, *self._papers.order_by("-pk").values_list("pk", flat=True)[:4])

    def _keys(self):
        return sorted({self._key(), *self._random.sample(KEYS, self._random.randint(1, 3))})

    def _new_key(self):
        is_told = self._connection.features.can_return_rows_from_bulk_insert  # Not on MySQL, where it has no event.
        return None if self._Paper._meta.auto_field and is_told else next(self._own_keys)

    def _code(self):
        return self._random.randrange(12)

    def _folder_key(self):
        return self._pick(None, *self._Folder.objects.order_by("pk").values_list("pk", flat=True))

    def _values(self):
        return {
            "title": self._pick("a", "b", "100%s"),
            "code": self._pick(None, None, self._code()),
            "status": self._pick(*STATUSES),
            "n": self._number(),
            "folder_id": self._folder_key(),
            "origin_id": self._folder_key(),
        }

    def _some(self):
        return list(self._papers.filter(pk__in=self._keys()).order_by("pk"))

    def _matching(self):
        return self._papers.filter(
            self._pick(
                Q(pk__in=self._keys()),
                Q(pk__in=self._keys(), n__gte=self._number()),
                Q(status=self._pick(*STATUSES), title="a"),
                Q(n=self._number()) & ~Q(title="b"),
                Q(folder__name=str(self._number())),
                Q(origin__isnull=True, tags=self._pick(*TAGS)),
                Q(folder__in=self._Folder.objects.filter(name=str(self._number()))),
                Q(Exists(self._Folder.objects.filter(pk=OuterRef("origin"), name="1"))),
                Q(pk__in=[]),
            )
        )

    def _step(self, depth=0):
        """Makes one write, or a block of them. Returns the name and the outcome of each."""
        if depth < 3 and self._random.random() < 0.15:
            return self._block(depth + 1)
        self._deck = self._deck or self._random.sample(writes := self._writes(), len(writes))
        name = self._deck.pop()
        try:
            return [(name, "returned", _plain(getattr(self, name)()))]
        except (Error, ValueError) as error:
            return [(name, "raised", type(error).__name__)]

    def _block(self, depth):
        trace, alias = [], self._connection.alias
        try:
            with transaction.atomic(alias, savepoint=self._random.random() < 0.8):
                for _ in range(3):
                    trace += self._step(depth)
                    if trace[-1][1] == "raised" and self._random.random() < 0.7:
                        raise Abort
                if (ending := self._random.random()) < 0.15:
                    raise Abort
                if ending < 0.3:
                    transaction.set_rollback(True, alias)
                doomed = transaction.get_rollback(alias)
        except Abort:
            return [*trace, ("block", "aborted", None)]
        except Error as error:
            return [*trace, ("block", "raised", type(error).__name__)]
        return [*trace, ("block", "returned", doomed)]

    def save(self):
        paper = self._Paper(pk=self._key(), **self._values())
        paper.save()
        return paper

    def save_folder(self):
        self._Folder(pk=self._pick(*FOLDERS), name=str(self._number())).save()

    def save_stale(self):
        self._stale += self._some()
        for paper in self._stale[:1]:
            del self._stale[0]
            paper.title = self._pick("a", "b")
            paper.save()

    def save_some_fields(self):
        paper = self._Paper(pk=self._key(), **self._values())
        paper.save(update_fields=self._pick(["n"], ["status", "title"], ["code", "folder"]))
        return paper

    def save_an_expression(self):
        papers = self._some()[:1]
        for paper in papers:
            paper.n = F("n") + 1
            paper.save(update_fields=self._pick(None, ["n"]))
        return papers

    def save_what_a_constraint_refuses(self):
        wrong = self._pick({"n": -1}, {"title": None}, {"origin_id": 999})
        self._Paper(pk=self._key(), **{**self._values(), **wrong}).save()

    def create(self):
        return self._papers.create(pk=self._pick(self._new_key(), self._new_key(), self._key()), **self._values())

    def get_or_create(self):
        return self._papers.get_or_create(pk=self._key(), defaults=self._values())

    def update_or_create(self):
        return self._papers.update_or_create(pk=self._key(), defaults=self._values())

    def update(self):
        return self._matching().update(n=self._pick(self._number(), F("n") + 1))

    def update_status(self):
        return self._papers.filter(pk__in=self._keys()).update(status=self._pick(*STATUSES))

    def update_what_it_filters_by(self):
        return self._papers.filter(status="draft", n=self._number()).update(status="final", n=F("n") + 1)

    def update_all(self):
        return self._papers.update(title=self._pick("a", "b"))

    def update_through_a_join(self):
        return self._papers.filter(folder__name=str(self._number())).update(folder=self._folder_key(), title="b")

    def update_from_a_subquery(self):
        newest = self._Folder.objects.filter(pk__lte=OuterRef("n")).values("name").annotate(top=Max("pk"))
        return self._matching().update(n=Coalesce(Subquery(newest.order_by("-top").values("top")[:1]), 0))

    def update_a_unique_field(self):
        return self._papers.filter(pk__in=self._keys()).update(code=self._pick(None, self._code(), F("id") + 20))

    def update_the_key(self):
        pk = self._pick(*KEYS)
        # By an even step, so that a routed row stays in the table where its key belongs.
        return self._papers.filter(pk=pk, tags=None).update(id=F("id") + (4 if pk < 5 else -4))

    def update_past_a_constraint(self):
        return self._matching().update(n=F("n") - 1)

    def bulk_update(self):
        papers = [self._Paper(pk=pk, **self._values()) for pk in self._keys()]
        return self._papers.bulk_update(papers, self._pick(["n"], ["status", "folder"]), self._pick(None, 2))

    def bulk_create(self):
        keys = [self._new_key(), self._pick(self._new_key(), self._key()), self._new_key()]
        return self._papers.bulk_create([self._Paper(pk=pk, **self._values()) for pk in keys], self._pick(None, 2))

    def bulk_create_ignoring_conflicts(self):
        papers = [self._Paper(pk=pk, **self._values()) for pk in self._keys()]
        papers.append(self._Paper(pk=self._new_key(), code=self._code()))
        return self._papers.bulk_create(papers, ignore_conflicts=True)

    def _upsert(self, papers, target):
        named = self._connection.features.supports_update_conflicts_with_target
        return self._papers.bulk_create(
            papers, update_conflicts=True, update_fields=["n", "status"], unique_fields=[target] * named
        )

    def upsert_by_key(self):
        return self._upsert([self._Paper(pk=pk, **self._values()) for pk in self._keys()], "pk")

    def upsert_by_a_unique_field(self):
        codes = self._random.sample(range(12), 2)
        papers = [self._Paper(pk=self._new_key(), **{**self._values(), "code": code}) for code in codes]
        return self._upsert(papers, "code")

    def delete_loaded(self):
        return [(paper.delete(), paper) for paper in self._some()[:1]]

    def delete_hand_built(self):
        return self._Paper(pk=self._key()).delete()

    def delete_matching(self):
        return self._matching().delete()

    def delete_folder(self):
        pk = self._pick(*FOLDERS)
        return self._pick(self._Folder(pk=pk), self._Folder.objects.filter(pk=pk)).delete()

    def move_by_reverse_key(self):
        for folder in self._Folder.objects.filter(pk=self._pick(*FOLDERS)):
            folder.sent.set(self._some())

    def change_tags(self):
        for paper in self._some():
            getattr(paper.tags, self._pick("add", "add", "remove"))(*self._random.sample(TAGS, 2))

    def change_papers_of_a_tag(self):
        self._Tag(pk=self._pick(*TAGS)).papers.set(self._some(), clear=self._pick(True, False))

    def replace_tag(self):
        deleted = self._Tag.objects.filter(pk=(pk := self._pick(*TAGS))).delete()
        return deleted, self._Tag.objects.create(pk=pk)


def tables_of(connection, library):
    links = twins.stored(connection, library.Paper.tags.through, "paper_id, tag_id")
    return rows_of(connection, library.Folder, library.Paper), set(links)


def prepare(connection, library, schema):
    if connection.vendor == "postgresql":  # Its sequences take no notice of explicit keys.
        twins.run(connection, f"SELECT setval(pg_get_serial_sequence('{library.Paper._meta.db_table}', 'id'), 100)")
    if schema:
        schema(connection, library.Paper)
    twins.install_triggers(connection, library.Folder, library.Paper)
    twins.fill(connection, library.Tag, "id", [[pk] for pk in TAGS])
    for pk in FOLDERS:
        library.Folder.objects.create(pk=pk, name=str(pk % 3))
    for pk, status in enumerate(["hidden", "draft", "final"], 1):
        library.Paper.objects.create(pk=pk, status=status)


def _steps(connection, observer, library, seed, count):
    program = Program(library, connection, seed)
    for _ in range(count):
        yield program._step(), tables_of(observer, library)
        if connection.settings_dict["OPTIONS"].get("pool"):
            connection.close()


def compare(connection, events, seed, count, schema=None, session=None):
    """`schema` alters the papers' table. `session` makes the context to run in, from the connection and the models.

    Returns the events of each step.
    """
    told = []
    pair = twins.libraries(twins.own_key, False) if schema is schemas.routed_insert else twins.libraries()
    models = [model for library in pair for model in vars(library).values()]
    with twins.tables(connection, *models), sessions.another(connection) as observer:
        for library in pair:
            prepare(connection, library, schema)
        copy = Copy().apply(events.take())
        with session(connection, models) if session else contextlib.nullcontext():
            expected = list(_steps(connection, observer, pair.untracked, seed, count))
            endings = Counter(ending for trace, _ in expected for _, ending, _ in trace)
            assert endings["returned"] > count / 5, f"the program proves little: {endings}"
            assert endings["raised"], f"the program proves little: {endings}"
            assert events.take() == []
            for index, (trace, tables) in enumerate(_steps(connection, observer, pair.tracked, seed, count)):
                where = f"step {index}: {', '.join(name for name, *_ in trace)}"
                assert trace == expected[index][0], f"{where}: the outcomes differ"
                assert tables == expected[index][1], f"{where}: the tables differ"
                try:
                    told.append(events.take())
                    copy.apply(told[-1])
                except AssertionError as error:
                    error.add_note(where)
                    raise
                assert (copy.rows, copy.links) == tables, f"{where}: the events do not rebuild the tables"
    return told
