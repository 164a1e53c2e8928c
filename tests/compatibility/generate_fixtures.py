"""Generate `fixtures/`: the data that release a39dd6d stores, and that release's responses when it reads the data back.

Run it with the Python of a checkout of a39dd6d (extra `train`, Python 3.11) and with `redis-server` on PATH:

    RELEASED_CHECKOUT/.venv/bin/python generate_fixtures.py OUTPUT_DIRECTORY

It uses only the release's CLI and HTTP API, and every face is synthetic. The stores are modified in one way: expiry
times move to the year 2200, so that sessions and the present visitor outlive the fixtures.

Never regenerate the fixtures with a later version to make a test pass. A new storage format needs a migration.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import redis
from generation.expected_responses import record_commands, record_exchanges, write_responses
from generation.released_server import run_cli, run_redis, run_server
from generation.stored_data import extend_redis_expiry, extend_sqlite_expiry, render_subjects, write_store

SQLITE_FILE = "sessions.sqlite3"


def generate_redis_store(work_directory, subjects):
    with run_redis(work_directory) as url, redis.from_url(url, decode_responses=True) as client:
        flags = ["--redis-url", url]
        ids = write_store(flags, subjects, with_files=False)
        extend_redis_expiry(client, ids["present"])
        client.save()
        shutil.copy(work_directory / "dump.rdb", "redis.rdb")
        with run_server(flags) as server:
            write_responses("redis", record_exchanges(server, ids))


def generate_sqlite_store(work_directory, subjects):
    record_directory = work_directory / "recordings"
    flags = ["--state-dir", work_directory, "--record-dir", record_directory, "--model-dir", "models"]
    ids = write_store(flags, subjects, with_files=True)
    extend_sqlite_expiry(work_directory / SQLITE_FILE, ids["present"])
    shutil.copy(work_directory / SQLITE_FILE, SQLITE_FILE)
    shutil.copytree(record_directory, "recordings", ignore=shutil.ignore_patterns(".lock"))
    with run_server(flags) as server:
        write_responses("sqlite", record_exchanges(server, ids))


def main(output_directory):
    output_directory.mkdir(parents=True)
    os.chdir(output_directory)
    os.environ.update(GAZESERVE_DEVICE="cpu", GAZESERVE_LOG_LEVEL="warning", GAZESERVE_DRAIN_S="0")
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        subjects = render_subjects(work_directory / "subjects")
        options = ["--backbone", "preact-resnet", "--affine", "--epochs", 20, "--work-dir", work_directory]
        run_cli("train", work_directory / "subjects", "--out", "models/hall", *options)
        generate_redis_store(work_directory, subjects)
        generate_sqlite_store(work_directory, subjects)
        record_commands(work_directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
