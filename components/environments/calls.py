"""Reading the tool calls in a model's turn, in the formats that chat templates teach."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlscale.components.core.agent import PLAIN, ToolSchema
from rlscale.components.core.errors import first_line
from rlscale.components.core.rows import structured

Parameters = Mapping[str, Mapping[str, Any]]
"""The JSON schema of each parameter, by the tool's name and then by its own."""
_JSON = json.JSONDecoder(strict=False)
_KINDS = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
}
_DEEPEST_SCHEMA = 6
_MOST_QUOTED_OPENINGS = 8
_GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    fault: str = ""
    """Why the call cannot be read, which the model is told."""


def parameters_of(schemas: Sequence[ToolSchema]) -> Parameters:
    whole = {each["function"]["name"]: each["function"]["parameters"] for each in schemas}
    return {
        tool: {name: {"$defs": schema.get("$defs", {})} | each for name, each in schema.get("properties", {}).items()}
        for tool, schema in whole.items()
    }


def has_text_unions(schemas: Sequence[ToolSchema]) -> bool:
    """Say whether some argument may be text or something else."""
    every = (schema for tool in parameters_of(schemas).values() for schema in tool.values())
    kinds = ({each.get("type") for each in _choices(schema, schema["$defs"])} for schema in every)
    return any("string" in each and len(each) > 1 for each in kinds)


def _json_calls(text: str, _: Parameters) -> list[Call]:
    """Read {"name": ..., "arguments": ...}, or a list of those."""
    found = _JSON.decode(text)
    return [
        Call(each["name"], structured(each.get("arguments", each.get("parameters", {}))))
        for each in (found if isinstance(found, list) else [found])
    ]


def _name_then_json(pattern: str) -> Callable[[str, Parameters], list[Call]]:
    def read(text: str, _: Parameters) -> list[Call]:
        if not (found := re.fullmatch(pattern, text, re.DOTALL)):
            raise ValueError("it needs the tool's name, and then its arguments as JSON")
        return [Call(found["name"], _JSON.decode(found["arguments"]))]

    return read


def _tagged(name_pattern: str, argument_pattern: str) -> Callable[[str, Parameters], list[Call]]:
    """Make a reader for formats that put each argument between tags, as bare text whatever its type."""

    def read(text: str, parameters: Parameters) -> list[Call]:
        named = re.match(name_pattern, text)
        if not named or re.sub(argument_pattern, "", text[named.end() :], flags=re.DOTALL).strip():
            raise ValueError("it needs the tool's name, and then each argument between its tags")
        pairs, schemas = re.findall(argument_pattern, text, re.DOTALL), parameters.get(named[1], {})
        return [Call(named[1], {key: _typed(value, schemas.get(key, {})) for key, value in pairs})]

    return read


def _typed(text: str, schema: Mapping[str, Any]) -> Any:
    """Read bare text as a value. Where text is allowed, it is read only as another of the parameter's types."""
    value, definitions = _value_in(text), schema.get("$defs", {})
    choices = _choices(schema, definitions)
    if not any(each.get("type") == "string" for each in choices):
        return value
    if isinstance(value, str) or any(text in each.get("enum", ()) for each in choices):
        return text
    return value if _fits(value, schema, definitions) else text


def _value_in(text: str) -> Any:
    try:
        return _JSON.decode({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    except (ValueError, RecursionError):
        try:
            # Python's own way to write a list or a mapping, unless it holds what JSON cannot.
            return json.loads(json.dumps(structured(text)))
        except TypeError:
            return text


def _choices(
    schema: Mapping[str, Any], definitions: Mapping[str, Any], depth: int = _DEEPEST_SCHEMA
) -> list[Mapping[str, Any]]:
    """Spell out a schema as some that each have one type, or none."""
    inner = [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())]
    if "$ref" in schema:
        inner.append(definitions.get(schema["$ref"].rpartition("/")[2], {}))
    kinds = schema.get("type")
    if inner and depth:
        choices = [choice for each in inner for choice in _choices(each, definitions, depth - 1)]
    else:
        choices = [{**schema, "type": kind} for kind in (kinds if isinstance(kinds, list) else [kinds])]
    return [*choices, {"type": "null"}] if schema.get("nullable") else choices


def _fits(value: Any, schema: Mapping[str, Any], definitions: Mapping[str, Any]) -> bool:
    if isinstance(value, float) and not math.isfinite(value):
        return False
    items = value if isinstance(value, list) else []
    return any(
        type(value) in _KINDS.get(each["type"], (type(value),))
        and value in each.get("enum", [value])
        and all(_fits(item, each.get("items", {}), definitions) for item in items)
        for each in _choices(schema, definitions)
    )


def _python_calls(text: str, parameters: Parameters) -> list[Call]:
    """Read name(1, key="value"), one a line or in a list. Only literals are taken, and nothing is run."""
    with warnings.catch_warnings(action="ignore"):
        statements = ast.parse(text).body
    values = [getattr(each, "value", None) if isinstance(each, ast.Expr) else None for each in statements]
    calls = []
    for node in (item for each in values for item in (each.elts if isinstance(each, ast.List) else [each])):
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
            raise ValueError("write it as name(arguments)")
        names = list(parameters.get(node.func.id, ()))
        if node.func.id in parameters and len(node.args) > len(names):
            raise ValueError(f"{node.func.id} takes only these arguments: {', '.join(names) or 'none'}")
        pairs = [*zip(names, node.args, strict=False), *((str(each.arg), each.value) for each in node.keywords)]
        calls.append(Call(node.func.id, {name: _literal(value) for name, value in pairs}))
    return calls


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Name) and node.id in ("true", "false", "null"):
        return json.loads(node.id)
    try:
        return json.loads(json.dumps(ast.literal_eval(node)))
    except (ValueError, TypeError):
        # Python's own message holds an address, which would differ from run to run.
        raise ValueError("each argument must be a number, a string in quotes, a list or a mapping") from None


def _gemma_call(text: str, parameters: Parameters) -> list[Call]:
    """Read call:name{key:value}, which is JSON with bare keys and a token of its own for quotes."""
    parts = [
        json.dumps(part) if index % 2 else re.sub(r"(?<=[{,])\s*([\w-]+):", r'"\1":', part)
        for index, part in enumerate(text.split(_GEMMA_QUOTE))
    ]
    return _name_then_json(r"call:(?P<name>[^{]+)(?P<arguments>\{.*)")("".join(parts), parameters)


@dataclass(frozen=True)
class CallFormat:
    """The patterns that open and close a call, and the reader of what lies between them."""

    opening: str
    closing: str
    read: Callable[[str, Parameters], list[Call]]

    @property
    def whole(self) -> str:
        """The pattern of one call, which runs to the end of the text if it is not closed."""
        return rf"(?:{self.opening}).*?(?:{self.closing}|\Z)"


_DEEPSEEK = "<\uff5ctool\u2581call\u2581{}\uff5c>"
FORMATS = {
    PLAIN: CallFormat("<call>", "</call>", _python_calls),
    "hermes": CallFormat("<tool_call>", "</tool_call>", _json_calls),
    "qwen_xml": CallFormat(
        "<tool_call>",
        r"</function>\s*</tool_call>",
        _tagged(r"<function=([^>\n]+)>", r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"),
    ),
    "glm": CallFormat(
        "<tool_call>",
        "</tool_call>",
        _tagged(r"([^<\s]+)", r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
    ),
    "llama": CallFormat(r'\A\s*(?:<\|python_tag\|>)?\s*(?=\{\s*"(?:name|type)")', r"\Z", _json_calls),
    "mistral_list": CallFormat(r"\[TOOL_CALLS\]", r"\Z", _json_calls),
    "mistral": CallFormat(
        r"\[TOOL_CALLS\]", r"\Z", _name_then_json(r"(?P<name>[^\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\](?P<arguments>.*)")
    ),
    "harmony": CallFormat(
        r"to=functions\.", r"\Z", _name_then_json(r"(?P<name>[^<\s]+).*?<\|message\|>(?P<arguments>.*)")
    ),
    "deepseek": CallFormat(
        _DEEPSEEK.format("begin"),
        _DEEPSEEK.format("end"),
        _name_then_json(
            "(?:function<\uff5ctool\u2581sep\uff5c>)?(?P<name>[^<\\s]+)"
            "(?:<\uff5ctool\u2581sep\uff5c>|\\s*```json)(?P<arguments>.*?)(?:```)?"
        ),
    ),
    "lfm": CallFormat(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", _python_calls),
    "olmo": CallFormat("<function_calls>", "</function_calls>", _python_calls),
    "gemma": CallFormat(r"<\|tool_call>", r"<tool_call\|>", _gemma_call),
}


def read_calls(text: str, call_format: str, parameters: Parameters) -> tuple[str, list[Call]]:
    """Return what a turn says before its first call, and its calls. One that cannot be read comes with its fault."""
    form = FORMATS[call_format]
    openings = list(re.finditer(form.opening, text))
    ends = [*(each.start() for each in openings), len(text)]
    calls: list[Call] = []
    at = 0
    while at < len(openings):
        # An argument may quote the tag that opens a call, so one that cannot be read is tried with what follows.
        start = openings[at].end()
        at += 1
        read = _read_one(text[start : ends[at]], form, parameters)
        for further in range(at + 1, len(ends))[:_MOST_QUOTED_OPENINGS] if read[0].fault else ():
            if not (longer := _read_one(text[start : ends[further]], form, parameters))[0].fault:
                at, read = further, longer
                break
        calls += read
    return text[: ends[0]], calls


def _read_one(attempt: str, form: CallFormat, parameters: Parameters) -> list[Call]:
    try:
        if not (closings := list(re.finditer(form.closing, attempt))):
            raise ValueError("it is never closed")
        read = form.read(attempt[: closings[-1].start()].strip(), parameters)
        if not read or not all(isinstance(call.name, str) and isinstance(call.arguments, dict) for call in read):
            raise TypeError
        return read
    except (ValueError, SyntaxError) as error:
        return [_malformed(first_line(error))]
    except (KeyError, TypeError, AttributeError, RecursionError, MemoryError):
        return [_malformed("it needs a tool's name, and its arguments by name")]


def _malformed(cause: str) -> Call:
    return Call("unknown", fault=f"The tool call is malformed: {cause}.")


def write_call(call: Call) -> str:
    return f"{call.name}({', '.join(f'{name}={value!r}' for name, value in call.arguments.items())})"


def describe_plain_tools(schemas: Sequence[ToolSchema]) -> str:
    """Write the part of a prompt that offers tools to a model whose template has no place for them."""
    lines = ["To use a tool, write <call>name(key=value)</call> and end your turn. The tools:"]
    for function in (each["function"] for each in schemas):
        properties = function["parameters"].get("properties", {})
        required = function["parameters"].get("required", [])
        listed = (f"{name}{'' if name in required else '?'}: {_kind(each)}" for name, each in properties.items())
        notes = [f"{name}: {each['description']}" for name, each in properties.items() if each.get("description")]
        lines.append(" ".join([f"{function['name']}({', '.join(listed)}):", function.get("description", ""), *notes]))
    return "\n".join(lines)


def _kind(schema: Mapping[str, Any]) -> str:
    shape = {name: each for name, each in schema.items() if name not in ("description", "title")}
    return str(shape["type"]) if shape.keys() == {"type"} else json.dumps(shape, ensure_ascii=False)
