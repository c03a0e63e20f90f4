"""A count of devices that can be recognised, with all that is computed from it."""

from collections.abc import Callable, Sized
from typing import Any

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv")


class FromDeviceCount:
    """A mark on a Python number."""


class DeviceCount(int, FromDeviceCount):
    pass


class _Fraction(float, FromDeviceCount):
    pass


class DeviceList(list[Any]):
    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return DeviceList(item) if isinstance(index, slice) else item


def marking_len(sized: Sized) -> int:
    """In place of `len`, whose result is always a plain int."""
    return DeviceCount(sized.__len__()) if isinstance(sized, DeviceList) else _len(sized)


def _marking(name: str) -> Callable[[Any, object], object]:
    def operation(number: Any, other: object) -> object:
        plain = float(number) if isinstance(number, float) or isinstance(other, float) else int(number)
        result = getattr(plain, name)(other)
        return result if result is NotImplemented else (DeviceCount if isinstance(result, int) else _Fraction)(result)

    return operation


_len = len
for _kind in (DeviceCount, _Fraction):
    for _name in (f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")):
        setattr(_kind, _name, _marking(_name))
