"""Runs Redis as the StatefulSet does, with the configuration and scripts in k8s/base/redis."""

import os
import subprocess

import psutil
import pytest

from api_calls import assert_problem, assert_success
from kubernetes_manifests import K8S_DIR, build_environment, expand_variables, find_resource, get_container
from processes import find_free_port, wait_until


class StatefulSetRedis:
    """A local Redis with the command and environment of the StatefulSet's container."""

    def __init__(self, directory):
        self._container = get_container(find_resource("StatefulSet", "gazeserve-redis"))
        self._variables = build_environment(self._container)
        self._process_options = {"cwd": directory, "env": {"PATH": os.environ["PATH"], **self._variables}}
        self.port = str(find_free_port())
        self.url = f"redis://:{self._variables['REDISCLI_AUTH']}@127.0.0.1:{self.port}/0"
        self.start()

    def start(self):
        command = self._translate_command([*self._container["command"], "--bind", "127.0.0.1", "--port", self.port])
        # Redis inherits Python's disposition of SIGXFSZ, so a write past RLIMIT_FSIZE fails as on a full disk.
        self.process = psutil.Popen(command, stdout=subprocess.DEVNULL, restore_signals=False, **self._process_options)
        wait_until(lambda: self.passes_probe("readinessProbe"))

    def passes_probe(self, probe_name):
        program, *arguments = self._container[probe_name]["exec"]["command"]
        return self.execute_command(program, "-p", self.port, *arguments).returncode == 0

    def execute_command(self, *command, **options):
        return subprocess.run(self._translate_command(command), capture_output=True, **self._process_options, **options)

    def _translate_command(self, command):
        """Expand the container's variables, and replace its mounted ConfigMap with the checkout's directory."""
        config_directory = str(K8S_DIR / "base/redis")
        arguments = [expand_variables(argument, self._variables) for argument in command]
        return [argument.replace("/etc/redis", config_directory) for argument in arguments]

    def stop(self):
        self.process.terminate()
        self.process.wait()


@pytest.fixture
def deployed_redis(tmp_path):
    redis = StatefulSetRedis(tmp_path)
    yield redis
    redis.stop()


def test_redis_requires_password_syncs_writes_and_never_evicts(deployed_redis):
    redis_cli = ("redis-cli", "-p", deployed_redis.port)
    assert b"NOAUTH" in deployed_redis.execute_command("env", "-u", "REDISCLI_AUTH", *redis_cli, "ping").stdout
    expected_config = {"appendonly": b"yes", "appendfsync": b"everysec", "maxmemory-policy": b"noeviction"}
    for name, expected_value in expected_config.items():
        assert deployed_redis.execute_command(*redis_cli, "config", "get", name).stdout.split()[1] == expected_value


def test_redis_serves_sessions_while_its_disk_is_full(deployed_redis, launch):
    http = launch(redis_url=deployed_redis.url).wait_until_ready().http
    session_paths = ["/v1/sessions/" + assert_success(http.post("/v1/sessions"))["id"]]
    deployed_redis.process.rlimit(psutil.RLIMIT_FSIZE, (1, psutil.RLIM_INFINITY))
    while (response := http.post("/v1/sessions")).is_success:
        session_paths.append("/v1/sessions/" + response.json()["id"])
    assert "MISCONF" in assert_problem(response, 503)
    assert_success(http.get(session_paths[0]))
    assert deployed_redis.passes_probe("readinessProbe")
    assert deployed_redis.passes_probe("livenessProbe")

    deployed_redis.process.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
    wait_until(lambda: http.post("/v1/sessions").is_success)
    deployed_redis.stop()
    deployed_redis.start()
    for session_path in session_paths:
        assert_success(http.get(session_path))


def test_restore_script_restores_valid_backup_and_rejects_corrupt_one(deployed_redis, launch):
    redis = deployed_redis
    http = launch(redis_url=redis.url).wait_until_ready().http

    def restart_redis():
        redis.stop()
        redis.start()
        wait_until(lambda: http.get("/v1/installations/hall").status_code != 503)

    screen = {"width_mm": 500, "height_mm": 300}
    installation = assert_success(http.put("/v1/installations/hall", json={"screen": screen}))
    session_id = assert_success(http.post("/v1/sessions", json={"installation": "hall"}))["id"]
    backup = redis.execute_command("sh", "/etc/redis/backup.sh", "-p", redis.port, check=True).stdout
    assert_success(http.delete("/v1/installations/hall"))
    assert_success(http.put("/v1/installations/after-backup", json={}))

    for corrupt_backup in (backup[:-20], b""):
        assert redis.execute_command("sh", "/etc/redis/restore.sh", input=corrupt_backup).returncode
    restart_redis()
    assert_success(http.get("/v1/installations/after-backup"))

    redis.execute_command("sh", "/etc/redis/restore.sh", input=backup, check=True)
    restart_redis()
    assert assert_success(http.get("/v1/installations/hall")) == installation
    assert_problem(http.get("/v1/installations/after-backup"), 404)

    assert_success(http.put("/v1/installations/after-restore", json={}))
    restart_redis()
    assert_success(http.get(f"/v1/sessions/{session_id}"))
    assert_success(http.get("/v1/installations/after-restore"))
