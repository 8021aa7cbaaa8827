"""PostgreSQL behind a pooler, and with few connections to give."""

import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psycopg
import pytest

from tests.failover.pair import Pair, status
from tests.postgresql import PASSWORD
from tests.rig import kill, needs, until
from tests.store.places import Place


@pytest.fixture
def pooled_url(postgresql):
    """Of a new database, by way of PgBouncer in transaction mode on a Unix socket."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    needs(program, "Debian's pgbouncer")
    (postgresql.dir / "users.txt").write_text(f'"taskyard" "{PASSWORD}"\n')
    (postgresql.dir / "pgbouncer.ini").write_text(
        f"[databases]\n* = host={postgresql.dir}\n[pgbouncer]\nunix_socket_dir = {postgresql.dir}\nlisten_port = 6432\n"
        "pool_mode = transaction\nauth_type = plain\nauth_file = users.txt\n"
    )
    url = f"{postgresql.new_database()}&port=6432"

    def answers():
        with suppress(psycopg.OperationalError), psycopg.connect(url):
            return True

    account = ["--user", "postgres"] if os.geteuid() == 0 else []
    with subprocess.Popen([program, "--quiet", *account, "pgbouncer.ini"], cwd=postgresql.dir) as process:
        try:
            until(answers, "PgBouncer")
            yield url
        finally:
            process.kill()


@pytest.fixture
def limited_url(postgresql):
    """Of a new database, for a role that may have three connections."""
    role = f"limited{os.urandom(4).hex()}"
    postgresql.ask(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}' CONNECTION LIMIT 3 IN ROLE taskyard")
    return postgresql.new_database().replace("//taskyard:", f"//{role}:")


def test_a_pooler_is_refused_at_the_start(rig, postgresql, pooled_url):
    complaint = rig.cli("server", "start", "--no-worker", "--store", pooled_url, status=2).stderr
    assert "PgBouncer" in complaint and "disk" not in complaint
    assert rig.server_pid is None
    assert postgresql.ask("SELECT 1 FROM pg_tables WHERE schemaname = 'taskyard'", pooled_url) == []


@pytest.mark.slow
def test_with_three_connections_the_leader_serves_many_readers_and_a_standby_takes_over(rig, postgresql, limited_url):
    pair = Pair(rig, limited_url)
    with closing(pair.site):
        pair.start_first()
        job = rig.submit(["true"], array="1-500", hold=True)

        def read_at_once():
            with ThreadPoolExecutor(8) as threads:
                assert set(threads.map(lambda _: job.show().id, range(100))) == {job.id}

        read_at_once()
        pair.start_second()
        read_at_once()
        assert postgresql.ask("SELECT record FROM taskyard.facts WHERE name = 'epoch'", limited_url) == [("1",)]
        kill(rig.server_pid)
        until(lambda: status(pair.second).leader, "the takeover")
        assert pair.second.client.job(job.id).state == "held"


def test_a_reader_waits_when_another_program_has_the_last_connection(postgresql, tmp_path):
    url = postgresql.new_database("CONNECTION LIMIT 5")
    with closing(Place(tmp_path / "store", url)) as place, ThreadPoolExecutor(1) as thread:
        store, has_read = place.open(), threading.Event()

        def read():
            with store.reading():
                has_read.set()

        with psycopg.connect(url), psycopg.connect(url), psycopg.connect(url):
            with store.reading():
                reader = thread.submit(read)
                refusal = f'too many connections for database "{url.partition("?")[0].rpartition("/")[2]}"'
                until(lambda: refusal in (postgresql.dir / "log").read_text(), "PostgreSQL to refuse it")
                assert not has_read.is_set()
            reader.result(60)
        assert not store.lost.done()
