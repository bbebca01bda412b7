"""Hash-consing: equal arguments give the same object, so common subexpressions are shared."""

import itertools
from typing import Any
from weakref import WeakValueDictionary

_instances: WeakValueDictionary[Any, Any] = WeakValueDictionary()
_serial_numbers = itertools.count()


class _InterningMeta(type):
    def __call__(cls, *arguments: Any) -> Any:
        instance = _instances.get((cls, arguments))
        if instance is None:
            instance = _instances[cls, arguments] = super().__call__(*arguments)
            instance.serial = next(_serial_numbers)
        return instance


class Interned(metaclass=_InterningMeta):
    serial: int  # larger than the serial of every operand
