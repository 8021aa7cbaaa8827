"""A failure here means that `websockets` has changed an undocumented part on which `taskyard/internals` relies."""

from taskyard.internals.websockets import apply_mask


def test_the_mask_repeats_over_the_data():
    assert apply_mask(bytes(5) + b"\xff", b"\1\2\3\4") == b"\1\2\3\4\1\xfd"
    assert type(apply_mask(b"", b"\1\2\3\4")) is bytes
