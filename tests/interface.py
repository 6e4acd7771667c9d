"""Describes the public interface, a fact to a line. `python -m tests.interface` updates interface.txt."""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import re
import sys
import types
import typing
from pathlib import Path

PINNED = Path(__file__).with_name("interface.txt")
HEADER = """\
# The public interface. Programs rely on every line, so none may go or change once it is released.
# `python -m tests.interface` records additions. A type that is not exported is named by the way to it.
"""
# What syntax calls. The other special methods are an object's own business.
PROTOCOLS = {"call", "contains", "enter", "exit", "getitem", "iter", "len", "next", "bool", "array", "float"}


def describe():
    modules = dict(_modules("jaxfront"))
    public = {
        f"{path}.{name}".removeprefix("jaxfront."): getattr(module, name)
        for path, module in modules.items()
        for name in module.__all__
        if f"{path}.{name}" not in modules
    }
    exported = {value: name for name, value in public.items() if inspect.isclass(value)}
    lines = ["__version__"] if hasattr(modules["jaxfront"], "__version__") else []
    for name, value in public.items():
        if inspect.isclass(value) and issubclass(value, Exception):
            lines += [name, *(f"{name} is a {base.__name__}" for base in value.__bases__)]
        elif inspect.isclass(value) and issubclass(value, enum.Enum):
            lines += [name, *(f"{name}.{member.name} = {member.value!r}" for member in value)]
        elif inspect.isclass(value):
            parameters = inspect.signature(value).parameters
            is_made_by_us = list(parameters) in ([], ["args", "kwargs"]) or any(
                p[0] == "_" for p in parameters
            )
            lines += [
                name + ("" if is_made_by_us else _signature(value)),
                *_members(name, value, exported, ()),
            ]
        else:
            lines += _function(name, value, exported, ()) if callable(value) else [name]
    return sorted(set(lines)) + sorted(_commands())


def _modules(path):
    module = importlib.import_module(path)
    yield path, module
    for name in module.__all__:
        if Path(module.__file__).with_name(name).is_dir():
            yield from _modules(f"{path}.{name}")


def _signature(function, *, is_method=False):
    """Without annotations, whose text differs between versions of Python and JAX."""
    parameters = [
        p.replace(annotation=p.empty, default=p.default if p.default is p.empty else _Default(p.default))
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters[is_method:]))


@dataclasses.dataclass(repr=False)
class _Default:
    value: object

    def __repr__(self):
        # A dataclass's default factory has no name, and `...` keeps the line parsable.
        return getattr(self.value, "__name__", "...") if "<" in repr(self.value) else repr(self.value)


def _function(path, function, exported, seen, *, is_method=False):
    yield path + _signature(function, is_method=is_method)
    yield from _reached(f"{path}()", _returned(function), exported, seen)


def _returned(function):
    """Its parameters' annotations are left alone, since they may name what only a type checker imports."""
    function = inspect.unwrap(function)
    hint = function.__annotations__.get("return")
    only = types.SimpleNamespace(__annotations__={"return": hint})
    return typing.get_type_hints(only, function.__globals__)["return"]


def _is_ours(kind):
    return inspect.isclass(kind) and kind.__module__.startswith("jaxfront.")


def _reached(path, hint, exported, seen):
    """What a value of type `hint` offers, if it is or holds one of our types."""
    for argument in typing.get_args(hint):
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        yield from _reached(path if is_union else f"{path}[]", argument, exported, seen)
    kind = typing.get_origin(hint) or hint
    if _is_ours(kind) and kind in exported:
        yield f"{path} is {exported[kind]}"
    elif _is_ours(kind) and kind not in seen:
        yield from _members(path, kind, exported, (*seen, kind))


def _members(path, kind, exported, seen):
    bases = [base for base in reversed(kind.__mro__) if _is_ours(base)]
    members = {name: member for base in bases for name, member in vars(base).items()}
    fields = {name: None for base in bases for name in _assigned(base)} | typing.get_type_hints(kind)
    if issubclass(kind, tuple):  # Programs unpack it, so even a new field would break them.
        yield f"{path} unpacks to {', '.join(kind._fields)}"
    for name in members.keys() | fields.keys():
        if name.startswith("_") and name not in {f"__{protocol}__" for protocol in PROTOCOLS}:
            continue
        member, where = members.get(name), f"{path}.{name}"
        if name not in fields and inspect.isroutine(member) and callable(getattr(kind, name)):
            yield from _function(
                where, getattr(kind, name), exported, seen, is_method=inspect.isfunction(member)
            )
        else:  # Fields and properties look alike to a program, so one may become the other.
            getter = getattr(member, "fget", None) or getattr(member, "func", None)
            hint = _returned(getter) if getter else fields.get(name)
            yield where
            yield from _reached(where, hint, exported, seen)


@functools.cache
def _assigned(kind):
    """The attributes that the methods of a class give `self`."""
    return {
        node.attr
        for node in ast.walk(ast.parse(inspect.getsource(kind)))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }


def _commands():
    from jaxfront.cli._main import COMMANDS

    for name, command in COMMANDS.items():
        yield " ".join(["jaxfront", name, *command.arguments])
        for field in dataclasses.fields(command.flags):
            flag, kind = f"jaxfront {name} --{field.name}", (typing.get_args(field.type) or [field.type])[0]
            yield f"{flag}: {kind.__name__} = {field.default!r}"
            yield from (f"{flag}={choice}" for choice in field.metadata["limits"].get("enum_values", ()))


def _parse_call(line):
    """A signature's name, and its parameters as (name, kind, default), or None for any other line."""
    if not (call := re.fullmatch(r"((?:[\w.]|\(\)|\[\])+)(\(.*\))", line)):
        return None
    found = ast.parse(f"def f{call[2]}: ...").body[0].args
    positional = [*((a, "position") for a in found.posonlyargs), *((a, "either") for a in found.args)]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    named = [*positional, *((a, "keyword") for a in found.kwonlyargs)]
    parameters = [(a.arg, kind, d and ast.unparse(d)) for (a, kind), d in zip(named, defaults, strict=True)]
    parameters += [(star, star, "") for star, a in (("*", found.vararg), ("**", found.kwarg)) if a]
    return call[1], parameters


def _takes_the_same_calls(old, new):
    left = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in left:
            return False
        new_place, new_kind, new_default = left.pop(name)
        has_moved = kind in ("position", "either") and new_place != place
        if has_moved or new_kind not in (kind, "either") or default not in (None, new_default):
            return False
    had_star = any(kind == "*" for _, kind, _ in old)
    return all(d is not None and not (had_star and kind == "either") for _, kind, d in left.values())


def compare(pinned, current):
    """Returns the pinned lines that no longer hold, and the current lines that are not pinned."""
    added = [line for line in current if line not in pinned]
    widened = dict(filter(None, map(_parse_call, added)))

    def holds(line):
        name, parameters = _parse_call(line) or (None, None)
        return name in widened and _takes_the_same_calls(parameters, widened[name])

    return [line for line in pinned if line not in current and not holds(line)], added


def read_pinned():
    return [line for line in PINNED.read_text(encoding="utf-8").splitlines() if not line.startswith("#")]


def break_message(broken, added):
    lines = [*(f"- {line}" for line in broken), *(f"+ {line}" for line in added)]
    return "\n".join(
        [
            "BREAK: programs that rely on the lines marked - would stop working. Put back what they "
            f"describe. Only a line that was never released may be deleted from tests/{PINNED.name}.",
            *lines,
        ]
    )


def main():
    current = describe()
    broken, added = compare(read_pinned(), current)
    if broken:
        sys.exit(break_message(broken, added))
    PINNED.write_text(HEADER + "".join(f"{line}\n" for line in current), encoding="utf-8")
    print("\n".join(f"+ {line}" for line in added) or "Nothing is new.")


if __name__ == "__main__":
    main()
