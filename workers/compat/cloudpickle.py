"""Pickles a notebook's function with cloudpickle, and digests it. See test_functions.py."""

import hashlib
import io
from collections.abc import Callable
from functools import cached_property, lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle

_LRU_CACHE = type(lru_cache(len))
_CODE = ["code", "consts", "names", "varnames", "freevars", "cellvars", "exceptiontable", "flags"]
_CODE += ["argcount", "posonlyargcount", "kwonlyargcount"]  # and nothing of files or lines
# Their pickles hold addresses, chunks or the last call's options, which the hasher of `datasets` leaves out.
_HASHED_BY_DATASETS = {
    "torch.Tensor",
    "pyarrow.lib.ChunkedArray",
    "pyarrow.lib.Table",
    "transformers.tokenization_utils_base.PreTrainedTokenizerBase",
}
# What Python and Pydantic derive from a class's definition, some of it late or with addresses in it.
_DERIVED = ("__slotnames__", "__annotations__", "__firstlineno__", "__signature__", "__pydantic_")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, cached_property):  # which holds a lock before Python 3.12
            return cached_property, (value.func,), {"attrname": value.attrname}
        if isinstance(value, _LRU_CACHE):  # which pickles itself by name, even from a notebook
            cached: Any = value
            if cached.__module__ in ("__main__", *cloudpickle.list_registry_pickle_by_value()):
                return _with_lru_cache, (cached.__wrapped__, cached.cache_parameters())
        reduced = super().reducer_override(value)
        if not _is_class_by_value(value, reduced):
            return reduced
        # With the class's id, loading would replace the methods of the notebook's own class.
        make, (*definition, _class_id, extra), *state = reduced
        return make, (*definition, None, extra), *state


class _Digester(_Pickler):
    """Writes what `_Pickler` does, less all that differs between processes. It cannot be loaded."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.imports: set[str] = set()

    def persistent_id(self, value: Any) -> Any:
        """Stands in for a value. Pickle shows which equal strings or tuples are one object, so copy those."""
        kind = type(value)
        if kind is str:
            return value.encode(errors="surrogatepass")
        if kind is tuple:
            return ["tuple", *value]
        if kind in (set, frozenset):  # whose order follows PYTHONHASHSEED
            return ["set", *sorted(value, key=repr)]
        if kind is CodeType:
            return [getattr(value, f"co_{name}") for name in _CODE]
        if kind is TypeVar:  # which cloudpickle gives a random id
            return repr(value)
        if kind.__module__ == "pydantic._internal._decorators" and kind.__name__ == "Decorator":
            return [value.info]  # a validator's fields and mode, without its class's address
        if any(f"{base.__module__}.{base.__name__}" in _HASHED_BY_DATASETS for base in kind.__mro__):
            from datasets.fingerprint import Hasher

            return Hasher.hash(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, ModuleType):
            self.imports.add(value.__name__)
        elif reduced is NotImplemented and isinstance(value, FunctionType | type | _LRU_CACHE):
            self.imports.add(value.__module__)
        elif isinstance(value, FunctionType):
            attributes, slots = reduced[2]
            del slots["_cloudpickle_submodules"]  # those that happen to be imported
            return list, (), [value.__code__, attributes, slots]
        elif _is_class_by_value(value, reduced):
            make, definition, (members, _), *_ = reduced
            derived = (*_DERIVED, "__doc__") if "__dataclass_fields__" in members else _DERIVED
            own = {name: member for name, member in members.items() if not name.startswith(derived)}
            return (
                make,
                definition,
                [own, *map(members.get, ("__pydantic_fields__", "__pydantic_decorators__"))],
            )
        return reduced


def dumps(value: Any) -> bytes:
    _Pickler(content := io.BytesIO()).dump(value)
    return content.getvalue()


def digest_and_imports(value: Any) -> tuple[str, set[str]]:
    """Digests what `dumps` stores, the same in any process, and names the modules that loading imports."""
    digester = _Digester(content := io.BytesIO())
    digester.dump(value)
    return hashlib.sha256(content.getbuffer()).hexdigest(), digester.imports


def _is_class_by_value(value: Any, reduced: Any) -> bool:
    return isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) > 2


def _with_lru_cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    """Stored pickles call this by name."""
    return lru_cache(**parameters)(function)
