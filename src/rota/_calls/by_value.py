"""cloudpickle, for what the other side cannot import: lambdas, closures, and all of a script or a notebook."""

import io
import sys
from functools import cache, lru_cache
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from rota._calls.execute import Reduced, arrived

CachedFunction = type(cache(id))


def is_importable(value: Any) -> bool:
    found = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def cached(function: Any, parameters: dict[str, Any]) -> Any:
    """Stored pickles name this."""
    return lru_cache(**parameters)(function)


def _is_in_script(value: object) -> bool:
    return isinstance(value, type) and getattr(sys.modules["__main__"], value.__name__, None) is value


def relocated(code: CodeType, filename: str) -> CodeType:
    return code.replace(co_filename=filename)


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.functions: list[FunctionType] = []
        self.classes: list[type] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # Some versions of cloudpickle drop the file's name, which tracebacks need.
            make, parts = self.dispatch_table[CodeType](value)
            return relocated, (Reduced(make, *parts), value.co_filename)
        if isinstance(value, CachedFunction) and not is_importable(value):  # cloudpickle would send only its name.
            return cached, (value.__wrapped__, value.cache_parameters())
        form = super().reducer_override(value)
        if form is not NotImplemented and isinstance(value, FunctionType):
            self.functions.append(value)
        elif form is not NotImplemented and _is_in_script(value):
            self.classes.append(value)
        return form


class _AnswerPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """A class that went back by value would have its methods replaced in the caller."""
        return NotImplemented if _is_in_script(value) else super().reducer_override(value)


def dump_call(value: object) -> bytes:
    pickler = _CallPickler(file := io.BytesIO())
    pickler.dump(Reduced(arrived, value, pickler.functions, pickler.classes))  # The lists fill as `value` is pickled.
    return file.getvalue()


def dump_answer(value: object) -> bytes:
    _AnswerPickler(file := io.BytesIO(), 5).dump(value)
    return file.getvalue()
