import hashlib

from fedprompt.common.wire import transport
from fedprompt.common.wire.transport import ReceivedObjects

KEY = hashlib.sha256(b"abcdef").hexdigest()


def test_pieces_must_follow_on_each_other():
    received = ReceivedObjects()
    assert received.add_piece(KEY, 0, b"abc", is_last=False)
    for offset in (-1, 0, 2, 4):
        assert not received.add_piece(KEY, offset, b"x", is_last=False)
    assert (received.size(KEY), received.get(KEY)) == (3, None)
    assert received.add_piece(KEY, 3, b"def", is_last=True)
    assert received.get(KEY) == b"abcdef"


def test_a_damaged_object_is_begun_again():
    received = ReceivedObjects()
    received.add_piece(KEY, 0, b"abX", is_last=False)
    assert not received.add_piece(KEY, 3, b"def", is_last=True)
    assert (received.size(KEY), received.get(KEY)) == (0, None)


def test_no_more_is_held_than_one_message(monkeypatch):
    monkeypatch.setattr(transport, "MAX_SERIALIZED_BYTES", 10)
    received = ReceivedObjects()
    assert received.add_piece(KEY, 0, b"abcdef", is_last=True)
    assert received.add_piece("new", 0, bytes(6), is_last=False)
    assert received.get(KEY) is None
    assert not received.add_piece("new", 6, bytes(6), is_last=False)
    assert received.size("new") == 0
