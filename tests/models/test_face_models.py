"""Fetching and verifying MediaPipe's face models."""

import io
import shutil
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gazeserve.errors import ModelUnavailable
from gazeserve.files import get_default_cache_dir
from gazeserve.models.face_models import LANDMARK_MODEL, PUBLISHED_FACE_MODELS, pull_face_models
from model_stores import flip_bit
from processes import STARTUP_TIMEOUT_S, run_gazeserve

WHEEL_NAME = "mediapipe-0.10.21-cp311-cp311-manylinux_2_28_x86_64.whl"
TRUNCATED_DOWNLOAD_BYTES = 100_000


@pytest.fixture(scope="module")
def verified_directory():
    return pull_face_models(get_default_cache_dir())


def build_wheel(model_directory):
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        for model in PUBLISHED_FACE_MODELS:
            archive.write(model_directory / model.file_name, f"mediapipe/modules/{model.module}/{model.file_name}")
        metadata = "Metadata-Version: 2.1\nName: mediapipe\nVersion: 0.10.21"
        archive.writestr("mediapipe-0.10.21.dist-info/METADATA", metadata)
        archive.writestr("mediapipe-0.10.21.dist-info/WHEEL", "Wheel-Version: 1.0")
    return wheel.getvalue()


@pytest.fixture
def package_index(verified_directory):
    """A package index on loopback with a wheel of the face models. While `truncates_wheel` is set, downloads abort."""
    wheel = build_wheel(verified_directory)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_wheel = self.path.endswith(".whl")
            body = wheel if is_wheel else f'<!DOCTYPE html><a href="/{WHEEL_NAME}">wheel</a>'.encode()
            self.send_response(200)
            self.send_header("content-type", "application/zip" if is_wheel else "text/html")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:TRUNCATED_DOWNLOAD_BYTES] if is_wheel and self.server.truncates_wheel else body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}/"
        server.truncates_wheel = True
        server.pip_environment = dict.fromkeys(("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS"), url)
        server.pip_environment |= {"PIP_NO_CACHE_DIR": "1", "PIP_RESUME_RETRIES": "0", "NO_PROXY": "127.0.0.1"}
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def test_pull_copies_models_from_directory(verified_directory, tmp_path):
    file_name = LANDMARK_MODEL.file_name
    directory = pull_face_models(tmp_path, verified_directory)
    assert (directory / file_name).read_bytes() == (verified_directory / file_name).read_bytes()


def test_pull_rejects_model_with_wrong_checksum(verified_directory, tmp_path):
    source = shutil.copytree(verified_directory, tmp_path / "source")
    (source / LANDMARK_MODEL.file_name).write_bytes(b"something else")
    with pytest.raises(ModelUnavailable, match="SHA-256"):
        pull_face_models(tmp_path / "cache", source)
    assert not (tmp_path / "cache/mediapipe" / LANDMARK_MODEL.file_name).exists()


def test_corrupt_cached_model_is_replaced_only_by_complete_download(
    launch, package_index, verified_directory, tmp_path
):
    corrupt_path = shutil.copytree(verified_directory, tmp_path / "mediapipe") / PUBLISHED_FACE_MODELS[0].file_name
    flip_bit(corrupt_path)
    server = launch(cache_dir=tmp_path, environment=package_index.pip_environment)
    assert server.process.wait(STARTUP_TIMEOUT_S) == 3
    assert "gazeserve models pull" in server.log.splitlines()[-1]

    package_index.truncates_wheel = False
    result = run_gazeserve(tmp_path, "models", "pull", "--cache-dir", tmp_path, **package_index.pip_environment)
    assert result.returncode == 0, result.stderr
    assert corrupt_path.read_bytes() == (verified_directory / corrupt_path.name).read_bytes()
