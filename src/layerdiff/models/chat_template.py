"""Turns a chat into a prompt with the model's own Jinja template, which is not trusted."""

import json
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from layerdiff.errors import InputError
from layerdiff.models.vocabulary import Vocabulary

Messages = Sequence[Mapping[str, Any]]


class TemplateOverrun(InputError):
    """The template ran out of time, so it is not worth trying on another chat."""


class ChatTemplate:
    """Renders in a process of its own, which starts on first use and ends with this object."""

    def __init__(self, source: str, vocabulary: Vocabulary, seconds: float = 5.0) -> None:
        self.source = source
        self._markers = {
            f"{name}_token": vocabulary.texts.get(ids[0], "") for name, ids in vocabulary.markers.items() if ids
        }
        self._seconds = seconds
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def render(
        self, messages: Messages, add_generation_prompt: bool = True, now: datetime | None = None, **names: Any
    ) -> str:
        """The prompt, which holds its own BOS. `names`, such as `tools`, are passed on to the template."""
        names = {**self._markers, **names, "messages": messages, "add_generation_prompt": add_generation_prompt}
        request = json.dumps([self.source, names, (now or datetime.now()).isoformat()])
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._process = self._start()
            process = self._process
            assert process.stdin and process.stdout
            print(request, file=process.stdin, flush=True)
            line = process.stdout.readline()
            if not line:
                self._process = None
                raise TemplateOverrun(
                    f"The chat template did not finish in {self._seconds:g} s. Correct it, or give a plain prompt."
                )
        answer: dict[str, str] = json.loads(line)
        if "error" in answer:
            raise InputError(f"The chat template fails on this chat ({answer['error']}). Change either of them.")
        return answer["prompt"]

    def _start(self) -> subprocess.Popen[str]:
        script = Path(__file__).with_name("template_sandbox.py")
        process = subprocess.Popen(
            [sys.executable, "-P", script, str(self._seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        weakref.finalize(self, _end, process)
        return process


def _end(process: subprocess.Popen[str]) -> None:
    with process:
        process.kill()


def default_template(vocabulary: Vocabulary | None) -> ChatTemplate | None:
    """The template for plain chats, if the model has one."""
    if vocabulary is None or "default" not in vocabulary.templates:
        return None
    return ChatTemplate(vocabulary.templates["default"], vocabulary)
