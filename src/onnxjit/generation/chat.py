"""Lays a conversation out as the model's chat template says, in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from onnxjit.errors import InputError, ModelError


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {reason}", "change the messages.")


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML, and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        names = {
            "raise_exception": _refuse,
            "strftime_now": lambda form: datetime.now().strftime(form),
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }
        try:
            self._template = sandbox.from_string(source, {**special_tokens, **names})
        except Exception as error:
            problem = f"the model's chat template is not valid: {error}."
            raise ModelError(problem, "correct it, or lay the prompt out as text.") from error

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**variables, "messages": messages})
        except InputError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            problem = f"the chat template fails on these messages: {error}."
            raise InputError(problem, "give each message a role and a text as content.") from error
