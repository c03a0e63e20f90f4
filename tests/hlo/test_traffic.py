import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.hlo.traffic import message_bytes, sent_bytes


@pytest.mark.parametrize(
    ("kind", "message", "sent"),
    [
        ("all-reduce", 800, 1400),
        ("all-gather", 800, 700),
        ("reduce-scatter", 6400, 5600),
        ("all-to-all", 800, 700),
        ("collective-permute", 800, 800),
        ("collective-broadcast", 800, 800),
        ("ragged-all-to-all", 800, 700),
        ("all-shuffle", None, None),
    ],
)
def test_an_800_byte_result_among_8_devices(kind, message, sent):
    assert (message_bytes(kind, 800, 8), sent_bytes(kind, 800, 8)) == (message, sent)
    assert sent_bytes(kind, 800, 1) == (None if sent is None else 0)
    assert sent_bytes(kind, None, 8) is None
    assert sent_bytes(kind, 800, None) is None


@given(st.integers(0, 2**60), st.integers(1, 4096))
def test_an_all_reduce_sends_as_much_as_a_reduce_scatter_and_an_all_gather(block, count):
    halves = sent_bytes("reduce-scatter", block, count) + sent_bytes("all-gather", block * count, count)
    assert sent_bytes("all-reduce", block * count, count) == halves == 2 * block * (count - 1)
