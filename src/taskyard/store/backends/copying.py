"""Copy every row between a SQLite file and a PostgreSQL database of the same format."""

from taskyard.store.database import Connection


def tables_of(sqlite: Connection) -> dict[str, int]:
    """Return the name of each table in a SQLite database, with its number of columns."""
    rows = sqlite.execute(
        "SELECT name, (SELECT count(*) FROM pragma_table_info(tables.name)) FROM sqlite_master AS tables"
        " WHERE type = 'table' AND name NOT GLOB 'sqlite_*'"
    )
    return dict(rows.fetchall())


def copy_rows(tables: dict[str, int], source: Connection, target: Connection) -> None:
    """Replace the rows of these tables in `target` with those in `source`."""
    for table, columns in tables.items():
        target.execute(f"DELETE FROM {table}")
        insert = f"INSERT INTO {table} VALUES ({', '.join('?' * columns)})"
        target.executemany(insert, source.scan(f"SELECT * FROM {table}"))
