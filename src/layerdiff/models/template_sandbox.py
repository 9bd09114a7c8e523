"""The process that runs chat templates: a line of JSON in, a line of JSON out.

A template is code from a downloaded file. Jinja's sandbox keeps it from Python's internals, but not from looping or
allocating for ever, so it runs here, where the system can stop it. This file is run as a script.
"""

import faulthandler
import json
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MEMORY = 512 << 20
_LONGEST_PROMPT = 16 << 20


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(source)


def _answer(source: str, names: dict[str, Any], now: str) -> dict[str, str]:
    try:
        functions = {"raise_exception": _refuse, "strftime_now": datetime.fromisoformat(now).strftime}
        prompt = _compiled(source).render(names | functions)
        if len(prompt) > _LONGEST_PROMPT:
            raise MemoryError
    except MemoryError:
        return {"error": "it needs too much memory"}
    except Exception as error:  # a template can raise anything
        return {"error": str(error)[:300] or type(error).__name__}
    return {"prompt": prompt}


def _serve(seconds: float) -> None:
    if sys.platform == "linux":  # other systems do not enforce the limit, and there only time bounds a template
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    for line in sys.stdin:
        # This watchdog needs no interpreter lock, so it also ends one endless call into C.
        faulthandler.dump_traceback_later(seconds, exit=True)
        answer = _answer(*json.loads(line))
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
