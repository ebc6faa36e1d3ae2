"""Copy a graph of Python objects without running any of the user's code.

`copy.deepcopy` would call `__deepcopy__` and `__reduce__` in the middle of training, and would miss
the globals and closures that a `forward` reads. A `GraphCopy` is plain data: it keeps no model,
file or worker process of the script's alive, and it can be built into new objects many times.
"""

from __future__ import annotations

import copy
import enum
import functools
import inspect
import logging
import random
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy
from torch import Tensor, nn

from gradcli.runtime import callsites, private
from gradcli.trace.entries import Held, Result, TapeEntry

MAX_DEPTH = 8  # helper objects and functions, one inside the other; modules do not count
MAX_ITEMS = 100_000  # a longer container is a data set, which is shared
MAX_OBJECTS = 1_000_000
MAX_ARRAY_BYTES = 16 << 20  # of all NumPy arrays together

_ATOMS = frozenset((int, float, complex, bool, str, bytes, type(None), type(...)))
_BASES: tuple[Any, ...] = (
    OrderedDict,
    defaultdict,
    dict,
    list,
    set,
    deque,
    SimpleNamespace,
    object,
)
_SHARED = (enum.Enum, logging.Logger, *private.OPERATOR_TYPES, *weakref.ProxyTypes)
_GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState)


class Variable(NamedTuple):
    """A global, a class attribute or a closure cell that the copied code reads, with its value."""

    owner: Any  # a dictionary of globals, a class or a cell
    name: str
    value: Any


class Disconnected:
    """A stand-in for a file, a socket or any other object that holds something outside Python."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None


@dataclass(eq=False, slots=True)
class _Recipe:
    """How to build one object: `make(*parts)`, and later `fill(object, *contents)`."""

    make: Callable[..., Any] = Disconnected
    parts: Sequence[Any] = ()
    fill: Callable[..., None] | None = None
    contents: Sequence[Any] = ()


StoreTensor = Callable[[Tensor, int], Callable[[], Any]]
"""Takes a tensor and its depth, and returns the function that builds its copy."""


class GraphCopy:
    """A copy of some objects, and of the variables that their code reads."""

    def __init__(self, root: Any, store: StoreTensor, earlier: Mapping[int, Any]) -> None:
        """`earlier` has, by `id`, the former contents of objects that have changed since."""
        reader = _Reader(store, earlier)
        self._root = reader.read_all(root)
        self._recipes, self._variables = reader.recipes, list(reader.variables.values())

    def build(self) -> tuple[Any, list[Variable]]:
        """Build new objects. Their code sees the variables only once those are assigned."""
        built: dict[_Recipe, Any] = {}

        def get(item: Any) -> Any:
            if type(item) is not _Recipe:
                return item
            if item not in built:
                built[item] = item.make(*map(get, item.parts))
            return built[item]

        for recipe in self._recipes:
            if recipe.fill:
                recipe.fill(get(recipe), *map(get, recipe.contents))
        return get(self._root), [each._replace(value=get(each.value)) for each in self._variables]


class _Reader:
    """Walks the live objects, nearest first, and writes a recipe for each."""

    def __init__(self, store: StoreTensor, earlier: Mapping[int, Any]) -> None:
        self.store, self.earlier = store, earlier
        self.recipes: list[_Recipe] = []
        self.variables: dict[tuple[int, str], Variable] = {}
        self._seen: dict[int, tuple[Any, _Recipe]] = {}
        self._pending: deque[tuple[Any, _Recipe, int]] = deque()
        self._scanned: set[int] = set()
        self._depth = 0
        self._array_bytes = 0

    def read_all(self, root: Any) -> Any:
        result = self._read(root, 0)
        while self._pending:
            value, recipe, self._depth = self._pending.popleft()
            self._describe(value, recipe, self._depth)
        return result

    def _read(self, value: Any, depth: int) -> Any:
        """Return the value itself if it cannot change, and otherwise its recipe."""
        if type(value) in _ATOMS:
            return value
        if id(value) not in self._seen:
            recipe = _Recipe()
            self._seen[id(value)] = value, recipe
            self.recipes.append(recipe)
            if depth == self._depth:
                self._pending.appendleft((value, recipe, depth))
            else:
                self._pending.append((value, recipe, depth))
        return self._seen[id(value)][1]

    def _each(self, values: Iterable[Any], depth: int) -> list[Any]:
        return [self._read(value, depth) for value in list(values)]

    def _describe(self, value: Any, recipe: _Recipe, depth: int) -> None:
        kind: Any = type(value)  # `isinstance` could run a `__class__` property
        if issubclass(kind, Tensor):
            recipe.make = self.store(self.earlier.get(id(value), value), depth)
            attributes = {k: v for k, v in vars(value).items() if type(v) in _ATOMS}
            if (hooks := private.gradient_hooks(value)) or attributes:
                recipe.fill = functools.partial(_finish_tensor, attributes)
                recipe.contents = self._each(hooks, depth + 1)
        elif kind is Held:
            recipe.make, recipe.parts = _same, [self._read(value.get(), depth)]
        elif (inner := private.unwrapped(value)) is not value:
            recipe.make, recipe.parts = _same, [self._read(inner, depth)]
        elif issubclass(kind, type):
            self._scan_class(value, depth)
            _share(value, recipe)
        elif depth > MAX_DEPTH or len(self.recipes) > MAX_OBJECTS or kind is GeneratorType:
            _borrow(value, recipe)
        elif hasattr(kind, "__del__"):  # its copy would be finalized too
            if issubclass(kind, nn.Module):
                _borrow(value, recipe)
        elif issubclass(kind, numpy.ndarray):
            self._describe_array(value, recipe)
        elif kind in _GENERATORS:
            recipe.make = functools.partial(copy.deepcopy, copy.deepcopy(value))
        elif kind in (FunctionType, MethodType, BuiltinMethodType, functools.partial, CellType):
            self._describe_callable(value, recipe, depth)
        elif issubclass(kind, tuple) and (kind is tuple or hasattr(kind, "_fields")):
            recipe.make = lambda *items: tuple.__new__(kind, items)
            recipe.parts = self._each(tuple.__iter__(value), depth)
        elif base := _plain_base(kind):
            self._describe_object(value, base, recipe, depth)
        else:
            _share(value, recipe)

    def _describe_array(self, array: Any, recipe: _Recipe) -> None:
        if array.dtype.hasobject or self._array_bytes + array.nbytes > MAX_ARRAY_BYTES:
            reference = weakref.ref(array)
            recipe.make = lambda: _read_only(reference())
        else:
            self._array_bytes += array.nbytes
            recipe.make = (
                array.copy().copy if type(array) is numpy.memmap else numpy.array(array).copy
            )

    def _describe_callable(self, value: Any, recipe: _Recipe, depth: int) -> None:
        if type(value) is MethodType:
            recipe.make = MethodType
            recipe.parts = self._each((value.__func__, value.__self__), depth)
        elif type(value) is functools.partial:
            recipe.make = _partial
            recipe.parts = self._each((value.func, value.args, value.keywords), depth)
        elif type(value) is CellType:
            recipe.make = CellType
            with suppress(ValueError):  # the variable has no value yet
                recipe.contents = ["cell_contents", self._read(value.cell_contents, depth)]
                recipe.fill = setattr
        elif type(value) is BuiltinMethodType:
            if type(value.__self__) in _BASES:  # such as `history.append`
                recipe.make = getattr
                recipe.parts = self._each((value.__self__, value.__name__), depth)
            else:
                _share(value, recipe)
        else:
            self._scan_function(value, depth)
            if value.__closure__ and callsites.owner(value.__code__.co_filename) != "hidden":
                code = value.__code__, value.__globals__, value.__name__
                recipe.make = functools.partial(_function, *code)
                defaults = value.__defaults__, value.__kwdefaults__
                recipe.parts = self._each((*defaults, *value.__closure__), depth + 1)
            else:
                _share(value, recipe)

    def _describe_object(self, value: Any, base: Any, recipe: _Recipe, depth: int) -> None:
        kind, attributes = type(value), _attributes(value, self.earlier)
        self._scan_class(kind, depth)
        is_container = base not in (object, SimpleNamespace)
        is_sentinel = base is object and not attributes
        if is_sentinel or (is_container and base.__len__(value) > MAX_ITEMS):
            _share(value, recipe)
            return
        if not (is_container or issubclass(kind, nn.Module | TapeEntry | Result)):
            depth += 1
        contents = self._each(attributes.values(), depth)
        if issubclass(base, dict):
            earlier = self.earlier.get(id(value))
            for key, item in list(base.items(value) if earlier is None else earlier.items()):
                contents += [self._read_key(key, depth), self._read(item, depth)]
        elif base is set:
            contents += [self._read_key(key, depth) for key in list(set.__iter__(value))]
        elif is_container:
            contents += self._each(base.__iter__(value), depth)
        recipe.make = functools.partial(_empty, base, kind)
        if base is deque:
            recipe.parts = [value.maxlen]
        elif base is defaultdict:
            recipe.parts = [self._read(value.default_factory, depth)]
        recipe.fill, recipe.contents = functools.partial(_fill, base, list(attributes)), contents

    def _read_key(self, key: Any, depth: int) -> Any:
        """A key is copied only if it hashes by identity, since its copy is filled in later."""
        kind: Any = type(key)
        by_identity = kind.__hash__ in (object.__hash__, Tensor.__hash__)
        return self._read(key, depth) if by_identity else key

    def _scan_class(self, kind: type, depth: int) -> None:
        """Note the attributes of the user's own classes, and what their methods read."""
        for cls in kind.__mro__:
            if id(cls) in self._scanned:
                continue
            self._scanned.add(id(cls))
            if not _is_users_class(cls):
                continue
            for name, member in list(vars(cls).items()):
                if function := _function_of(member):
                    self._scan_function(function, depth)
                    for cell in function.__closure__ or ():
                        with suppress(ValueError):  # the variable has no value yet
                            self._note(cell, "cell_contents", cell.cell_contents, depth)
                elif not name.startswith(("__", "_abc_")) and not hasattr(type(member), "__get__"):
                    self._note(cls, name, member, depth)

    def _scan_function(self, function: FunctionType, depth: int) -> None:
        """Note the globals that a function of the user's reads, in their other modules too."""
        function = inspect.unwrap(function)
        if type(function) is not FunctionType or id(function) in self._scanned:
            return
        self._scanned.add(id(function))
        if callsites.owner(function.__code__.co_filename) != "user":
            return
        names, scopes = set(_names_in(function.__code__)), [function.__globals__]
        for scope in scopes:
            for name in names.intersection(list(scope)):
                value = scope[name]
                if type(value) is not ModuleType:
                    self._note(scope, name, value, depth)
                elif _is_users_module(value) and not any(vars(value) is each for each in scopes):
                    scopes.append(vars(value))

    def _note(self, owner: Any, name: str, value: Any, depth: int) -> None:
        is_code = issubclass(type(value), type | FunctionType)
        recipe = self._read(value, depth if is_code else depth + 1)
        self.variables.setdefault((id(owner), name), Variable(owner, name, recipe))


def _names_in(code: CodeType) -> Iterator[str]:
    """The names of globals and attributes in some code, and in the functions inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_users_module(module: Any) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and callsites.owner(file) == "user"


def _is_users_class(cls: type) -> bool:
    """A class in a notebook, or in a script that `runpy` has run, has no module with a file."""
    module = sys.modules.get(cls.__module__)
    return module is None or cls.__module__ == "__main__" or _is_users_module(module)


def _function_of(member: Any) -> FunctionType | None:
    if type(member) in (staticmethod, classmethod):
        member = member.__func__
    elif type(member) is property:
        member = member.fget
    return member if type(member) is FunctionType else None


def _plain_base(kind: Any) -> Any:
    """The built-in type under a class, if an instance has no state but Python's to copy."""
    ours = kind.__module__.partition(".")[0] == "gradcli" and not issubclass(
        kind, TapeEntry | Result
    )
    if ours or issubclass(kind, _SHARED):
        return None
    base = next(each for each in kind.__mro__ if each in _BASES)
    try:
        base.__new__(kind)
    except TypeError:  # a C type lies between the two
        return None
    return base


def _attributes(value: Any, earlier: Mapping[int, Any]) -> dict[Any, Any]:
    """An object's attributes: by name for those in `__dict__`, and by descriptor for slots."""
    found: dict[Any, Any] = {}
    with suppress(AttributeError):
        table = object.__getattribute__(value, "__dict__")
        found.update(earlier.get(id(table), table))
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            for slot in vars(cls).values():
                if type(slot) is MemberDescriptorType:
                    with suppress(AttributeError):
                        found[slot] = slot.__get__(value)
    if issubclass(type(value), nn.Module):
        found.pop(private.COMPILED_CALL, None)
    return found


def _share(value: Any, recipe: _Recipe) -> None:
    recipe.make = lambda: value


def _borrow(value: Any, recipe: _Recipe) -> None:
    """Use the original if it is still alive, and None if it is not."""
    try:
        recipe.make = weakref.ref(value)
    except TypeError:
        recipe.make = type(None) if type(value) in _BASES else lambda: value


def _same(value: Any) -> Any:
    return value


def _read_only(array: Any) -> Any:
    if array is not None:
        array = array.view()
        array.flags.writeable = False
    return array


def _partial(function: Any, args: Any, keywords: dict[str, Any]) -> Callable[..., Any]:
    """`keywords` is filled in only later, so the result must keep that very dictionary."""
    made: Any = functools.partial(function)
    made.__setstate__((function, args, keywords, None))
    return made  # type: ignore[no-any-return]


def _function(code: CodeType, scope: Any, name: str, *parts: Any) -> FunctionType:
    defaults, keyword_defaults, *cells = parts
    function = FunctionType(code, scope, name, defaults, tuple(cells))
    function.__kwdefaults__ = keyword_defaults
    return function


def _finish_tensor(attributes: dict[str, Any], tensor: Tensor | None, *hooks: Any) -> None:
    if tensor is None:
        return
    vars(tensor).update(attributes | vars(tensor))
    if tensor.requires_grad and not private.gradient_hooks(tensor):
        for hook in hooks:
            tensor.register_hook(hook)


def _empty(base: Any, kind: type, setting: Any = None) -> Any:
    """`setting` is a deque's `maxlen`, or a defaultdict's factory."""
    made = base.__new__(kind)
    if base is deque:
        deque.__init__(made, (), setting)
    elif base is defaultdict:
        defaultdict.__init__(made, setting)
    return made


def _fill(base: Any, names: list[Any], made: Any, *contents: Any) -> None:
    for name, value in zip(names, contents):
        if type(name) is MemberDescriptorType:
            name.__set__(made, value)
        else:
            object.__getattribute__(made, "__dict__")[name] = value
    items = contents[len(names) :]
    if issubclass(base, dict):
        for key, value in zip(items[::2], items[1::2]):
            base.__setitem__(made, key, value)
    elif items:
        (set.update if base is set else base.extend)(made, items)
