"""What people do to a table behind Django's back. Each takes a model that has `status` and `n`."""

from tests.transparency.twins import run


def _trigger(connection, table, timing, body):
    name = f"{table}_{'_'.join(timing.lower().split())}"
    run(
        connection,
        f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body} END $$",
        f"CREATE TRIGGER {name} {timing} ON {table} FOR EACH ROW EXECUTE FUNCTION {name}()",
    )


def row_security(connection, model):
    """Only drafts can be updated, a sealed row cannot be deleted, and a hidden one cannot be seen."""
    table = model._meta.db_table
    run(
        connection,
        f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY",
        f"CREATE POLICY reading ON {table} FOR SELECT USING (status <> 'hidden')",
        f"CREATE POLICY adding ON {table} FOR INSERT WITH CHECK (status <> 'sealed' OR n = 0)",
        f"CREATE POLICY changing ON {table} FOR UPDATE USING (status = 'draft') WITH CHECK (true)",
        f"CREATE POLICY removing ON {table} FOR DELETE USING (status IN ('draft', 'final'))",
    )


def changing_trigger(connection, model):
    """A row whose `n` is written as 2 becomes final."""
    table = model._meta.db_table
    for action in ("INSERT", "UPDATE"):
        if connection.vendor == "postgresql":
            body = "IF NEW.n = 2 THEN NEW.status = 'final'; END IF; RETURN NEW;"
            _trigger(connection, table, f"BEFORE {action}", body)
        elif connection.vendor == "mysql":
            body = "SET NEW.status = IF(NEW.n = 2, 'final', NEW.status)"
            run(connection, f"CREATE TRIGGER {table}_{action} BEFORE {action} ON {table} FOR EACH ROW {body}")
        else:  # SQLite's triggers cannot assign to NEW.
            body = f"WHEN NEW.n = 2 BEGIN UPDATE {table} SET status = 'final' WHERE id = NEW.id; END"
            run(connection, f"CREATE TRIGGER {table}_{action} AFTER {action} ON {table} {body}")


def soft_delete(connection, model):
    """A delete only marks a row, unless it is a draft."""
    table = model._meta.db_table
    mark = f"UPDATE {table} SET status = 'deleted' WHERE id = OLD.id;"
    if connection.vendor == "postgresql":
        body = f"IF OLD.status = 'draft' THEN RETURN OLD; END IF; {mark} RETURN NULL;"
        _trigger(connection, table, "BEFORE DELETE", body)
    else:
        body = f"WHEN OLD.status <> 'draft' BEGIN {mark} SELECT RAISE(IGNORE); END"
        run(connection, f"CREATE TRIGGER {table}_keep BEFORE DELETE ON {table} {body}")


def routed_insert(connection, model):
    """Rows with even keys go to a child table, as in partitioning by inheritance."""
    table = model._meta.db_table
    run(connection, f"CREATE TABLE {table}_even (LIKE {table} INCLUDING INDEXES) INHERITS ({table})")
    body = f"IF mod(NEW.id, 2) = 1 THEN RETURN NEW; END IF; INSERT INTO {table}_even VALUES (NEW.*); RETURN NULL;"
    _trigger(connection, table, "BEFORE INSERT", body)


def view(connection, model):
    """The model's table becomes a writable view, which takes `status` from the nullable side of a join."""
    table = model._meta.db_table
    columns = [field.column for field in model._meta.concrete_fields if field.column != "status"]
    listed, new = ", ".join(columns), ", ".join(f"NEW.{column}" for column in columns)
    run(
        connection,
        f"ALTER TABLE {table} RENAME TO {table}_base",
        f"ALTER TABLE {table}_base DROP COLUMN status",
        f"CREATE TABLE {table}_side (id integer PRIMARY KEY"
        f" REFERENCES {table}_base ON UPDATE CASCADE ON DELETE CASCADE, status varchar(20) NOT NULL)",
        f"CREATE VIEW {table} AS SELECT base.*, side.status"
        f" FROM {table}_base base LEFT JOIN {table}_side side ON side.id = base.id",
    )
    bodies = {
        "INSERT": f"NEW.id = coalesce(NEW.id, nextval(pg_get_serial_sequence('{table}_base', 'id')));"
        f" INSERT INTO {table}_base ({listed}) VALUES ({new});"
        f" INSERT INTO {table}_side VALUES (NEW.id, NEW.status); RETURN NEW;",
        "UPDATE": f"UPDATE {table}_base SET ({listed}) = ({new}) WHERE id = OLD.id;"
        f" UPDATE {table}_side SET status = NEW.status WHERE id = NEW.id; RETURN NEW;",
        "DELETE": f"DELETE FROM {table}_base WHERE id = OLD.id; RETURN OLD;",
    }
    for action, body in bodies.items():
        _trigger(connection, table, f"INSTEAD OF {action}", body)


def _partition(connection, table, method, key, bounds):
    run(
        connection,
        f"ALTER TABLE {table} RENAME TO {table}_old",
        f"CREATE TABLE {table} (LIKE {table}_old INCLUDING CONSTRAINTS, PRIMARY KEY ({key})) PARTITION BY {method}",
        f"DROP TABLE {table}_old CASCADE",
        f"CREATE SEQUENCE {table}_keys START 101 OWNED BY {table}.id",
        f"ALTER TABLE {table} ALTER id SET DEFAULT nextval('{table}_keys')",
        f"CREATE TABLE {table}_some PARTITION OF {table} FOR VALUES {bounds}",
        f"CREATE TABLE {table}_rest PARTITION OF {table} DEFAULT",
    )


def partitions_by_key(connection, model):
    _partition(connection, model._meta.db_table, "RANGE (id)", "id", "FROM (1) TO (5)")


def partitions_by_status(connection, model):
    table = model._meta.db_table
    _partition(connection, table, "LIST (status)", "id, status", "IN ('draft')")
    # No index can keep `id` unique across partitions.
    body = f"IF (SELECT count(*) FROM {table} WHERE id = NEW.id) > 1 THEN RAISE unique_violation; END IF; RETURN NULL;"
    _trigger(connection, table, "AFTER INSERT OR UPDATE", body)
