"""How many bytes a collective moves.

The model is that of nccl-tests (https://github.com/NVIDIA/nccl-tests/blob/master/doc/PERFORMANCE.md). For a group of
n devices, each sends the message times a factor:

    kind                  message                        factor
    all-reduce            the buffer                     2(n-1)/n
    all-gather            the full array: the result     (n-1)/n
    reduce-scatter        the full array: n results      (n-1)/n
    all-to-all            the local buffer               (n-1)/n
    ragged-all-to-all     the smaller of its two buffers (n-1)/n
    permute, broadcast    the buffer                     1

Over a collective's time, the message gives algorithm bandwidth and the bytes sent give bus bandwidth. It is a model:
the algorithm that a library picks may send more or less. The sizes of a ragged-all-to-all are data. It is taken to be
evenly routed and to fill its smaller buffer, as for experts, whose other buffer has room for the worst routing.
"""

_RING_PASSES = {"all-reduce": 2, "all-gather": 1, "reduce-scatter": 1, "all-to-all": 1, "ragged-all-to-all": 1}
_SENT_WHOLE = {"collective-permute", "collective-broadcast", "send", "recv"}


def message_bytes(kind: str, result_bytes: int | None, group_size: int | None) -> int | None:
    """None where it is unknown. For a ragged-all-to-all, give the smaller buffer as its result."""
    if result_bytes is None or (kind not in _RING_PASSES and kind not in _SENT_WHOLE):
        return None
    if kind == "reduce-scatter":
        return None if group_size is None else result_bytes * group_size
    return result_bytes


def sent_bytes(kind: str, result_bytes: int | None, group_size: int | None) -> int | None:
    """Bytes that one device sends in one execution, rounded up; None where it is unknown."""
    message = message_bytes(kind, result_bytes, group_size)
    if message is None or group_size is None:
        return None
    if kind in _SENT_WHOLE:
        return message if group_size > 1 else 0
    return -(-message * _RING_PASSES[kind] * (group_size - 1) // group_size)
