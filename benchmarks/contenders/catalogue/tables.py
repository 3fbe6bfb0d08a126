"""What the benchmark does to the catalogue's tables by SQL, past both contenders."""

import psycopg

PRODUCTS = "catalogue_product"
COLUMNS = "id, name, description, price, stock, is_listed, checked_at, brand_id"
BOOKKEEPING = "flu_django_replicarow"

_ROWS = """
n, 'Espresso beans ' || n, 'A dark roast from three farms, ground to order. Lot ' || n || '.', n % 10000 / 100.0,
n % 500, n % 7 > 0, timestamptz '2024-01-01 00:00Z' + n * interval '1.000001 seconds', 1 + n % 100
"""


def value(database: psycopg.Connection, query: str) -> object:
    return database.execute(query).fetchone()[0]


def fill(database: psycopg.Connection, rows: int, *, revisions: bool = False) -> None:
    names, values = (", cqrs_revision, cqrs_updated", ", 0, now()") if revisions else ("", "")
    database.execute(
        f"INSERT INTO {PRODUCTS} ({COLUMNS}{names}) SELECT {_ROWS}{values} FROM generate_series(1, {rows}) AS n"
    )


def spoil(database: psycopg.Connection, key: int) -> None:
    database.execute(f"UPDATE {PRODUCTS} SET price = price + 0.01 WHERE id = {key}")


def settle(*databases: psycopg.Connection) -> None:
    """So that PostgreSQL does not tidy up after one measure during the next."""
    for database in databases:
        database.execute("VACUUM ANALYZE")
    databases[0].execute("CHECKPOINT")


def require_equal(source: psycopg.Connection, replica: psycopg.Connection) -> None:
    query = f"SELECT count(*), sum(hashtextextended(({COLUMNS})::text, 0)) FROM {PRODUCTS}"
    if (wanted := source.execute(query).fetchone()) != (found := replica.execute(query).fetchone()):
        raise AssertionError(f"the replica's count and checksum are {found}, and the source's {wanted}")


def bytes_per_row(database: psycopg.Connection, table: str) -> float:
    """With its indexes."""
    return value(database, f"SELECT pg_total_relation_size('{table}')::float / count(*) FROM {PRODUCTS}")
