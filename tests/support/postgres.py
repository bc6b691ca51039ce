"""A real PostgreSQL server on loopback, which lasts as long as the test session."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
import uuid

import pytest

PASSWORD = "fake-pg-password"


class Postgres:
    def __init__(self):
        initdb = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
        assert initdb, "These tests need the PostgreSQL server's programs."
        self.programs = os.path.dirname(os.path.realpath(initdb))
        self.folder = tempfile.mkdtemp(prefix="nbfallback-pg-")
        self.user = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root
        with open(f"{self.folder}/password", "w") as file:
            file.write(PASSWORD)
        if self.user:
            shutil.chown(self.folder, self.user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.run("initdb", "--no-sync", "-U", "tester", "-E", "UTF8", "-A", "password", "--pwfile", "password")
        self.start()

    def run(self, program, *arguments):
        command = [f"{self.programs}/{program}", "-D", "data", *arguments]
        subprocess.run(command, cwd=self.folder, user=self.user, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.folder} -N 200"
        self.run("pg_ctl", "start", "-w", "-l", "log", "-o", options)

    def stop(self, mode="fast"):
        self.run("pg_ctl", "stop", "-w", "-m", mode)

    def processes(self):
        import psutil

        with open(f"{self.folder}/data/postmaster.pid") as file:
            server = psutil.Process(int(file.readline()))
        return [server, *server.children()]

    def close(self):
        self.stop("immediate")
        shutil.rmtree(self.folder)

    def url(self, database):
        return f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def execute(self, sql, url=None):
        import psycopg

        with psycopg.connect(url or self.url("postgres"), autocommit=True) as db:
            db.execute(sql)

    def new_url(self):
        """The URL of a new, empty database."""
        database = f"journal_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {database}")
        return self.url(database)


@pytest.fixture(scope="session")
def postgres():
    server = Postgres()
    yield server
    server.close()


@pytest.fixture
def postgres_url(postgres):
    return postgres.new_url()
