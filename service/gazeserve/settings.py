"""The server's settings. In order of precedence: `gazeserve serve` options, GAZESERVE_* variables, `.env`."""

import codecs
import io
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from dotenv import dotenv_values
from dotenv.parser import parse_stream
from pydantic import AfterValidator, BeforeValidator, DirectoryPath, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from gazeserve.errors import InvalidInput
from gazeserve.files import get_default_cache_dir
from gazeserve.limits import DEFAULT_MAX_PIXELS
from gazeserve.origins import OPAQUE_ORIGIN, WILDCARD, is_loopback, normalize_host_pattern, normalize_origin

ENV_PREFIX = "GAZESERVE_"
ENV_FILE = Path(".env")
SOURCE_VARIABLE = "GAZESERVE_SOURCE"  # for `gazeserve stream`: keeps a camera's password out of the process list
MIN_KEY_LENGTH = 16
CASE_INSENSITIVE = BeforeValidator(str.lower)
ExpandedPath = Annotated[Path, AfterValidator(Path.expanduser)]
ExistingDirectory = Annotated[DirectoryPath, BeforeValidator(os.path.expanduser)]


def _build_list_validator(normalize_entry: Callable[[str], str]) -> BeforeValidator:
    def parse_list(value: str | list[str]) -> list[str]:
        """Split on commas, semicolons and whitespace. A JSON array's brackets and quotes are removed."""
        text = value if isinstance(value, str) else ",".join(value)
        text = re.sub(r"^\s*\[(.*)\]\s*$", r"\1", text)
        entries = re.findall(r"""[^\s,;"']+""", text)
        return [normalize_entry(entry) for entry in entries]

    return BeforeValidator(parse_list)


class Settings(BaseSettings):
    """The validated, immutable settings. Each field's description is also its command-line help."""

    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX,
        env_ignore_empty=True,
        extra="ignore",
        allow_inf_nan=False,
        str_strip_whitespace=True,
        frozen=True,
    )

    host: str = Field("127.0.0.1", min_length=1, description="Address to listen on.")
    port: int = Field(8000, ge=1, le=65535, description="Port to listen on.")
    api_key: SecretStr | None = Field(None, description="Clients must send it as `Authorization: Bearer`.")
    allow_unauthenticated: bool = Field(False, description="true allows a non-loopback host without an API key.")
    cors_origins: Annotated[tuple[str, ...], NoDecode, _build_list_validator(normalize_origin)] = Field(
        (), description="Allowed CORS origins, comma-separated."
    )
    allowed_hosts: Annotated[tuple[str, ...], NoDecode, _build_list_validator(normalize_host_pattern)] = Field(
        (), description="Allowed hostnames besides localhost, comma-separated. Default: none; with an API key, any."
    )
    redis_url: SecretStr | None = Field(None, description="Keep sessions in this Redis rather than in SQLite.")
    state_dir: ExpandedPath = Field(
        platformdirs.user_state_path("gazeserve"), description="Directory of the SQLite store."
    )
    cache_dir: ExpandedPath = Field(
        get_default_cache_dir(), description="Directory of the face models and compiled networks."
    )
    model_dir: ExistingDirectory | None = Field(
        None, description="Directory of your own models, in addition to the built-in ones."
    )
    record_dir: ExpandedPath | None = Field(
        None, description="Directory for labeled frames of people who consent. Unset, recording is disabled."
    )
    model: str | None = Field(None, description="Default model, as NAME or NAME@VERSION.")
    device: Annotated[Literal["auto", "cpu", "cuda"], CASE_INSENSITIVE] = Field(
        "auto", description="auto, cpu or cuda."
    )
    gpu_decodes: bool = Field(False, description="Decode JPEGs on the GPU: less CPU time, but slightly other pixels.")
    processes: int | None = Field(None, ge=1, description="Server processes. Default: one for every three cores.")
    workers: int | None = Field(None, ge=1, description="Batching threads per process. Default: cores per process.")
    max_batch: int = Field(8, ge=1, description="Maximum frames per batch.")
    max_queue: int = Field(64, ge=1, description="Maximum queued frames per process.")
    deadline_ms: int = Field(10_000, ge=1, description="Deadline for a frame's result.")
    max_body_bytes: int = Field(48 << 20, ge=1024, description="Maximum size of an image upload.")
    max_message_bytes: int = Field(4 << 20, ge=1024, description="Maximum size of a WebSocket message.")
    body_budget_bytes: int = Field(
        256 << 20, ge=1024, description="Memory budget for large request bodies, per process."
    )
    max_pixels: int = Field(DEFAULT_MAX_PIXELS, ge=1, description="Maximum pixels per image.")
    upload_timeout_s: float = Field(30, gt=0, description="Timeout for receiving a request's body.")
    header_timeout_s: float = Field(10, gt=0, description="Timeout for receiving a request's headers.")
    max_connections: int = Field(900, ge=1, description="Maximum connections per process. Idle ones are evicted.")
    max_clip_bytes: int = Field(1 << 30, ge=1024, description="Maximum size of a video upload.")
    max_clip_s: float = Field(1200, gt=0, description="Maximum duration of a video.")
    max_clips: int = Field(4, ge=1, description="Maximum clips analyzed concurrently per process. Others are queued.")
    clip_budget_bytes: int = Field(2 << 30, ge=1024, description="Memory budget for uploaded clips, per process.")
    decode_timeout_s: float = Field(20, gt=0, description="Timeout for decoding a video's next frame.")
    max_streams: int = Field(256, ge=1, description="Maximum open streams per process.")
    max_clock_lead_s: float = Field(
        10, ge=2, description="Maximum lead of a session's counted time over the wall clock."
    )
    max_sessions: int = Field(10_000, ge=1, description="Maximum unexpired sessions in the store.")
    max_samples: int = Field(3000, ge=1, description="Maximum calibration samples per session. The oldest are evicted.")
    store_timeout_s: float = Field(2, gt=0, description="Timeout for a Redis call or for SQLite's lock.")
    drain_s: int = Field(1, ge=0, description="Time after SIGTERM during which new requests are still accepted.")
    shutdown_timeout_s: int = Field(20, ge=1, description="Timeout for in-flight requests to finish after draining.")
    log_level: Annotated[Literal["debug", "info", "warning", "error"], CASE_INSENSITIVE] = Field(
        "info", description="debug (every request), info, warning or error."
    )
    log_format: Annotated[Literal["auto", "json", "text"], CASE_INSENSITIVE] = Field(
        "auto", description="json, text, or auto: text on a terminal."
    )

    @field_validator("port", mode="before")
    @classmethod
    def _reject_kubernetes_service_link(cls, port: object) -> object:
        if str(port).startswith("tcp://"):
            raise ValueError("Kubernetes sets this for a Service named gazeserve. Set enableServiceLinks: false")
        return port

    @field_validator("api_key")
    @classmethod
    def _validate_api_key(cls, key: SecretStr | None) -> SecretStr | None:
        if key is not None and not re.fullmatch(f"[!-~]{{{MIN_KEY_LENGTH},}}", key.get_secret_value()):
            raise ValueError(
                f"expected {MIN_KEY_LENGTH} or more ASCII characters without spaces, as from `openssl rand -hex 24`"
            )
        return key

    @field_validator("redis_url")
    @classmethod
    def _validate_redis_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not url.get_secret_value().startswith(("redis://", "rediss://", "unix://")):
            raise ValueError("expected redis://HOST:PORT/DB, rediss://… or unix://…")
        return url


def load_settings(**flags: Any) -> Settings:
    """Load and validate the settings. A flag that is None counts as not given.

    Raises `InvalidInput`, whose message never includes a value, because that may contain a password.
    """
    overrides = {name: value for name, value in flags.items() if value is not None}
    try:
        _check_env_file()
        return Settings(_env_file=ENV_FILE, _env_file_encoding=_detect_env_encoding(), **overrides)
    except ValidationError as validation_error:
        messages = [
            f"{_format_setting_name(str(error['loc'][0]))}: {error['msg']}" for error in validation_error.errors()
        ]
        raise InvalidInput("\n".join(messages).replace("Value error, ", "")) from None
    except UnicodeDecodeError:
        raise InvalidInput(".env is not UTF-8 text. Save it again as UTF-8.") from None


def check_unauthenticated_access(settings: Settings) -> None:
    """Raise `InvalidInput` if remote clients or web pages would have access without an API key or an opt-in."""
    if settings.api_key or settings.allow_unauthenticated:
        return
    remedy = f"Set {ENV_PREFIX}API_KEY, or {ENV_PREFIX}ALLOW_UNAUTHENTICATED=true to run without authentication."
    if not is_loopback(settings.host):
        raise InvalidInput(
            f"{_format_setting_name('host')}: anyone who reaches {settings.host} could use the service. {remedy}"
        )
    if {WILDCARD, OPAQUE_ORIGIN} & {*settings.cors_origins}:
        raise InvalidInput(
            f"{_format_setting_name('cors_origins')}: {WILDCARD!r} or {OPAQUE_ORIGIN!r} allows unauthenticated requests"
            f" from any origin. {remedy}"
        )
    if WILDCARD in settings.allowed_hosts:
        raise InvalidInput(
            f"{_format_setting_name('allowed_hosts')}: {WILDCARD!r} allows unauthenticated requests from any web page,"
            f" through DNS rebinding. {remedy}"
        )


def find_unknown_variables() -> list[str]:
    """Return the GAZESERVE_* names in the environment and in `.env` that match no setting."""
    known_names = {ENV_PREFIX + name.upper() for name in Settings.model_fields} | {SOURCE_VARIABLE}
    defined_names = {*os.environ, *dotenv_values(ENV_FILE, encoding=_detect_env_encoding())}
    return sorted(
        name for name in defined_names if name.upper().startswith(ENV_PREFIX) and name.upper() not in known_names
    )


def read_env_file_source() -> str | None:
    """Return the value of `SOURCE_VARIABLE` in `.env`, if it has one."""
    values = dotenv_values(ENV_FILE, encoding=_detect_env_encoding())
    return next((value for name, value in values.items() if name.upper() == SOURCE_VARIABLE), None)


def _check_env_file() -> None:
    """Reject a malformed GAZESERVE_* line, which dotenv would silently skip, even if it sets the API key."""
    text = ENV_FILE.read_text(_detect_env_encoding()) if ENV_FILE.is_file() else ""
    if "\0" in text:
        raise InvalidInput(".env is partly UTF-16, as PowerShell's `>>` leaves it. Write it again as UTF-8.")
    for line in parse_stream(io.StringIO(text)):
        name_match = re.search(rf"^[^#=\n]*({ENV_PREFIX}\w+)", line.original.string, re.MULTILINE | re.IGNORECASE)
        if name_match is None:
            continue
        name = name_match[1]
        if line.key != name or line.value is None:
            raise InvalidInput(f".env cannot be read at {name}. Expected a line {name}=VALUE.")
        if re.search(r"[\a-\r]", line.value):
            raise InvalidInput(
                f"In .env, double quotes turn the backslashes of {name} into escapes. Remove the quotes."
            )


def _detect_env_encoding() -> str:
    """Return the encoding of `.env` from its byte order mark. PowerShell's `>` writes UTF-16."""
    is_utf_16 = ENV_FILE.is_file() and ENV_FILE.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "utf-16" if is_utf_16 else "utf-8-sig"


def _format_setting_name(name: str) -> str:
    return f"{ENV_PREFIX}{name.upper()} (--{name.replace('_', '-')})"
