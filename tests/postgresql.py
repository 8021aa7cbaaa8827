"""A real PostgreSQL for tests, on a Unix socket in a folder of its own."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psycopg

from tests.rig import needs, until

PASSWORD = "hunter2-of-the-tests"


class PostgreSQL:
    """Its roles, `taskyard` and `other`, are no superusers, and need their password."""

    def __init__(self):
        found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        needs(found, "Debian's postgresql")
        self._programs = found[-1].parent
        self._account = {"user": "postgres", "group": "postgres", "extra_groups": []} if os.geteuid() == 0 else {}
        self._numbers = itertools.count(1)
        self.dir = Path(tempfile.mkdtemp(prefix="taskyard-pg-"))  # pytest's own folders are closed to other accounts
        if self._account:
            shutil.chown(self.dir, "postgres")
        initdb = [self._programs / "initdb", "-E", "UTF8", "--no-locale", "--no-sync", "-U", "postgres", "data"]
        subprocess.run(initdb, check=True, capture_output=True, cwd=self.dir, **self._account)
        (self.dir / "data/pg_hba.conf").write_text("local all postgres trust\nlocal all all password\n")
        self.start()
        self.ask(f"CREATE ROLE taskyard LOGIN PASSWORD '{PASSWORD}'; CREATE ROLE other LOGIN PASSWORD '{PASSWORD}'")

    def start(self):
        command = [self._programs / "postgres", "-D", "data", "-k", self.dir, "-c", "listen_addresses="]
        command += ["-c", "fsync=off"]  # only its process is ever killed, not the machine
        with open(self.dir / "log", "ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.dir, **self._account)
        until(self._answers, "PostgreSQL")

    def _answers(self):
        assert self._process.poll() is None, (self.dir / "log").read_text()
        with suppress(psycopg.OperationalError):
            return self.ask("SELECT 1")

    def crash(self):
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def ask(self, query, url="/postgres"):
        """As the superuser, in the database of that URL."""
        name = url.partition("?")[0].rpartition("/")[2]
        with psycopg.connect(host=str(self.dir), user="postgres", dbname=name, autocommit=True) as db:
            cursor = db.execute(query)
            return cursor.fetchall() if cursor.description else None

    def run(self, program, url, *arguments):
        """The output of one of its client programs."""
        return subprocess.run([self._programs / program, *arguments, url], check=True, stdout=subprocess.PIPE).stdout

    def new_database(self, options=""):
        """Its URL."""
        name = f"yard{next(self._numbers)}"
        self.ask(f"CREATE DATABASE {name} OWNER taskyard {options}")
        return f"postgresql://taskyard:{PASSWORD}@/{name}?host={self.dir}"

    def close(self):
        self.crash()
        shutil.rmtree(self.dir)
