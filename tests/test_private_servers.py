import pytest

from tests.support.private_mariadb import private_mariadb


@pytest.mark.soak
def test_private_mariadb_leaves_the_temporary_tables_of_other_servers_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (table := tmp_path / "#sql-temptable-1-1-1.MAI").touch()
    with private_mariadb():
        assert table.exists()
