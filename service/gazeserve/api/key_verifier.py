"""Verifies API keys, and throttles a client that guesses them."""

from enum import Enum, auto
from functools import lru_cache
from hmac import compare_digest
from ipaddress import IPv6Address, ip_address, ip_network
from typing import NamedTuple

from cachetools import TTLCache
from starlette.types import Scope

MAX_WRONG_KEYS = 10
THROTTLE_WINDOW_S = 60
AUTHENTICATED_CLIENT_TTL_S = 7 * 86_400
MAX_TRACKED_CLIENTS = 10_000
IPV6_CLIENT_PREFIX_BITS = 64
MAX_ADDRESS_BYTES = 64


class KeyStatus(Enum):
    """The result of verifying a request's key."""

    MISSING = auto()
    CORRECT = auto()
    WRONG = auto()
    THROTTLED = auto()


class _Client(NamedTuple):
    peer_address: str
    public_address: str | None
    """None if the request shows only private addresses, behind which a proxy or NAT may hide many clients."""


class KeyVerifier:
    """Throttles a client after `MAX_WRONG_KEYS` different wrong keys within `THROTTLE_WINDOW_S`.

    A throttled client's keys are not compared, so that a correct guess looks like a wrong one. That would lock out a
    key holder who shares its address, so it applies only to a public address that has not sent the correct key.
    """

    def __init__(self, api_key: bytes) -> None:
        self._api_key = api_key
        self._wrong_key_hashes: TTLCache[_Client, set[int]] = TTLCache(MAX_TRACKED_CLIENTS, THROTTLE_WINDOW_S)
        self._authenticated_clients: TTLCache[_Client, bool] = TTLCache(MAX_TRACKED_CLIENTS, AUTHENTICATED_CLIENT_TTL_S)

    def verify_key(self, key: bytes, scope: Scope) -> KeyStatus:
        """Verify `key`, which the request `scope` has sent, and count it if it is wrong."""
        if not key:
            return KeyStatus.MISSING
        client = _identify_client(scope)
        wrong_key_hashes = self._wrong_key_hashes.get(client, set())
        is_throttled = len(wrong_key_hashes) >= MAX_WRONG_KEYS
        is_blocked = is_throttled and client.public_address and client not in self._authenticated_clients
        if not is_blocked and compare_digest(key, self._api_key):
            if client.public_address:
                self._authenticated_clients[client] = True
            return KeyStatus.CORRECT
        if is_throttled:
            return KeyStatus.WRONG if hash(key) in wrong_key_hashes else KeyStatus.THROTTLED
        self._wrong_key_hashes.setdefault(client, wrong_key_hashes).add(hash(key))
        return KeyStatus.WRONG


def _identify_client(scope: Scope) -> _Client:
    """Identify a client by its peer address and, behind a proxy on a private address, by `X-Forwarded-For`.

    Only the last entry is used, which that proxy has appended. The peer address is part of the identity, so that a
    forged header on a direct connection cannot get a client of the proxy throttled.
    """
    peer_address = scope["client"][0] if scope.get("client") else ""
    if public_address := _normalize_public_address(peer_address):
        return _Client("", public_address)
    forwarded_for = dict(scope["headers"]).get(b"x-forwarded-for", b"")
    forwarded_address = forwarded_for.rpartition(b",")[2].strip()[:MAX_ADDRESS_BYTES]
    return _Client(peer_address, _normalize_public_address(forwarded_address.decode("latin-1")))


@lru_cache(maxsize=1024)
def _normalize_public_address(text: str) -> str | None:
    """Return a public IPv4 address, or a public IPv6 address's network. Return None for anything else."""
    try:
        address = ip_address(text)
    except ValueError:
        return None
    if not address.is_global:
        return None
    if isinstance(address, IPv6Address):
        return str(address.ipv4_mapped or ip_network((int(address), IPV6_CLIENT_PREFIX_BITS), strict=False))
    return str(address)
