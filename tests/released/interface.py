"""Describes signatures, op schemas and command-line flags as JSON, and compares two descriptions."""

import argparse
import importlib.util
import inspect
import re
from unittest import mock

import torch

import lora_ops
from lora_ops import cli

# A trainers' module is described only where its library is installed.
TRAINERS = {f"lora_ops.integrations.{library}": library for library in ("transformers", "trl")}
MODULES = (
    "lora_ops",
    "lora_ops.parallel",
    "lora_ops.integrations.vllm",
    *(module for module, library in TRAINERS.items() if importlib.util.find_spec(library)),
)
REQUIRED = "<required>"
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def parameters_of(function):
    return [
        {
            "name": p.name,
            "kind": p.kind.name,
            "default": REQUIRED if p.default is p.empty else repr(p.default),
        }
        for p in inspect.signature(function).parameters.values()
    ]


def _members(owner, name):
    """The public methods' parameters, and None for each other public attribute."""
    members = {key: getattr(owner, key) for key in dir(owner) if not key.startswith("_")}
    return {
        f"{name}.{key}": parameters_of(member) if inspect.isroutine(member) else None
        for key, member in members.items()
    }


def names():
    """Each public name, with its parameters if users call it."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            # Of the classes, only Adapters has a public constructor.
            is_called = inspect.isfunction(value) or value is lora_ops.Adapters
            found[f"{module.__name__}.{name}"] = parameters_of(value) if is_called else None
    meta = lora_ops.integrations.vllm.LoRAKernelMeta.make(1, 1, "cpu")
    pool = lora_ops.attach(torch.nn.Sequential(torch.nn.Linear(4, 4)), 1, 1)
    shard = {
        f"Shard.{field}": None for field in lora_ops.parallel.Shard.__dataclass_fields__ if field[0] != "_"
    }
    weight = lora_ops.pack_weight(torch.zeros(1, 16, dtype=torch.uint8), torch.ones(1, 1))
    found |= _members(meta, "LoRAKernelMeta") | _members(pool, "pool") | _members(weight, "PackedWeight")
    return found | shard


def schemas():
    """The schema of each public op. Those with a leading underscore are internal, and may change."""
    ops = [name for name in torch._C._dispatch_get_all_op_names() if re.match("lora::[^_]", name)]
    return {name: str(torch._C._get_schema(name, "")) for name in sorted(ops)}


def parse_schema(text):
    """An op's parameters, and its results. A type says whether the op writes to the argument."""
    schema = torch._C.parse_schema(text)

    def type_of(argument):
        return str(argument.real_type) + "!" * argument.is_write

    parameters = [
        {
            "name": argument.name,
            "kind": "KEYWORD_ONLY" if argument.kwarg_only else "POSITIONAL_OR_KEYWORD",
            "default": repr(argument.default_value) if argument.has_default_value() else REQUIRED,
            "type": type_of(argument),
        }
        for argument in schema.arguments
    ]
    return parameters, [type_of(result) for result in schema.returns]


def broken_calls(released, current):
    """Why some call with the released parameters would fail or change its meaning. Empty if none would."""
    reasons, by_name = [], {parameter["name"]: parameter for parameter in current}
    positional = [parameter for parameter in current if parameter["kind"] in _POSITIONAL]
    matched = []
    for place, old in enumerate(released):
        name, kind = old["name"], old["kind"]
        if kind in _VARIADIC:
            new = next((parameter for parameter in current if parameter["kind"] == kind), None)
        elif kind in _POSITIONAL:
            new = positional[place] if place < len(positional) else None
        else:
            new = by_name.get(name)
        is_named = kind in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")
        if new is None or (is_named and (new["name"] != name or new["kind"] not in (kind, _POSITIONAL[1]))):
            reasons.append(f"{name} is gone or has moved")
            continue
        matched.append(new)
        if old["default"] not in (REQUIRED, new["default"]):
            reasons.append(f"{name} has another default")
        if old.get("type") != new.get("type"):
            reasons.append(f"{name} has another type")
    for new in current:
        if new not in matched and new["default"] == REQUIRED and new["kind"] not in _VARIADIC:
            reasons.append(f"{new['name']} is new, and has no default")
    return reasons


def _parser():
    """The parser that the entry point builds."""
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True) as parse:
        parse.side_effect = StopIteration
        try:
            cli.main([])
        except StopIteration:
            return parse.call_args.args[0]


def commands():
    (subcommands,) = [action for action in _parser()._actions if action.nargs == argparse.PARSER]
    return {
        command: {
            flag: {
                "nargs": action.nargs,
                "required": action.required,
                "default": None if action.default is None else str(action.default),
                "choices": action.choices and list(action.choices),
            }
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
        }
        for command, parser in subcommands.choices.items()
    }
