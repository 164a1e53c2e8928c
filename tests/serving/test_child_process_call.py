"""Calling a function in a child process."""

import os

import pytest

from gazeserve.errors import PayloadTooLarge
from gazeserve.limits import validate_image_size
from gazeserve.serving.child_process_call import call_in_child_process


def test_call_returns_result_of_child_process():
    assert call_in_child_process(os.getppid) == os.getpid()


def test_call_raises_error_of_child_process():
    with pytest.raises(PayloadTooLarge, match="3x4 pixels"):
        call_in_child_process(validate_image_size, 3, 4, 11)
