"""Throttling of wrong API keys. The addresses appear only in mock requests."""

import pytest

from gazeserve.api.key_verifier import MAX_WRONG_KEYS, THROTTLE_WINDOW_S, KeyStatus, KeyVerifier

API_KEY = b"the-correct-key-1234"
PROXY = "10.0.0.2"


def build_scope(peer_address, forwarded_for=None):
    return {
        "client": (peer_address, 1),
        "headers": [(b"x-forwarded-for", forwarded_for.encode())] if forwarded_for else [],
    }


def exhaust_wrong_keys(verifier, scope):
    statuses = [verifier.verify_key(b"guess %d" % index, scope) for index in range(MAX_WRONG_KEYS + 1)]
    assert statuses == [KeyStatus.WRONG] * MAX_WRONG_KEYS + [KeyStatus.THROTTLED]


@pytest.mark.parametrize(
    ("guessing_client", "next_client", "expected_status"),
    [
        pytest.param(["44.0.0.1"], ["44.0.0.1"], KeyStatus.THROTTLED, id="same_address"),
        pytest.param(["44.0.0.1"], ["::ffff:44.0.0.1"], KeyStatus.THROTTLED, id="ipv4_mapped"),
        pytest.param(["44.0.0.1"], ["44.0.0.1", "44.0.0.9"], KeyStatus.THROTTLED, id="public_peer_forges_header"),
        pytest.param(["2600::1"], ["2600::2"], KeyStatus.THROTTLED, id="same_ipv6_network"),
        pytest.param([PROXY, "44.0.0.1"], [PROXY, "44.0.0.9, 44.0.0.1"], KeyStatus.THROTTLED, id="forged_first_entry"),
        pytest.param(["44.0.0.1"], ["44.0.0.2"], KeyStatus.CORRECT, id="other_address"),
        pytest.param([PROXY, "44.0.0.1"], [PROXY, "44.0.0.2"], KeyStatus.CORRECT, id="other_client_of_proxy"),
        pytest.param(["10.0.0.7", "44.0.0.2"], [PROXY, "44.0.0.2"], KeyStatus.CORRECT, id="impersonated_client"),
        pytest.param([PROXY], [PROXY], KeyStatus.CORRECT, id="proxy_without_header"),
        pytest.param([PROXY, "10.0.0.3"], [PROXY, "10.0.0.3"], KeyStatus.CORRECT, id="proxy_behind_nat"),
        pytest.param([PROXY, "\xe9"], [PROXY, "\xe9"], KeyStatus.CORRECT, id="malformed_header"),
    ],
)
def test_correct_key_is_rejected_only_from_guessing_client(guessing_client, next_client, expected_status):
    verifier = KeyVerifier(API_KEY)
    exhaust_wrong_keys(verifier, build_scope(*guessing_client))
    assert verifier.verify_key(API_KEY, build_scope(*next_client)) is expected_status


def test_key_holder_is_not_locked_out_by_guesses_from_its_address():
    verifier = KeyVerifier(API_KEY)
    scope = build_scope(PROXY, "44.0.0.1")
    assert verifier.verify_key(API_KEY, scope) is KeyStatus.CORRECT
    exhaust_wrong_keys(verifier, scope)
    assert verifier.verify_key(API_KEY, scope) is KeyStatus.CORRECT


def test_repeated_outdated_key_is_not_throttled():
    verifier = KeyVerifier(API_KEY)
    scope = build_scope("44.0.0.1")
    assert {verifier.verify_key(b"previous key", scope) for _ in range(100)} == {KeyStatus.WRONG}
    assert verifier.verify_key(API_KEY, scope) is KeyStatus.CORRECT


def test_throttling_ends_after_window():
    verifier = KeyVerifier(API_KEY)
    scope = build_scope("44.0.0.1")
    exhaust_wrong_keys(verifier, scope)
    cache = verifier._wrong_key_hashes
    cache.expire(cache.timer() + THROTTLE_WINDOW_S)
    assert verifier.verify_key(API_KEY, scope) is KeyStatus.CORRECT
