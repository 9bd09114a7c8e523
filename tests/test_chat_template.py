"""Chat templates are rendered as transformers renders them, and cannot do harm."""

import sys

import pytest

from layerdiff.errors import InputError
from layerdiff.models.chat_template import ChatTemplate
from layerdiff.models.vocabulary import Vocabulary

VOCABULARY = Vocabulary({1: "<s>"}, None, {1}, {1}, {"bos": [1], "eos": []}, {})
CHAT = [{"role": "user", "content": "é <b>"}]


def test_a_template_has_the_names_and_filters_that_models_use():
    source = "{{ bos_token }}{% generation %}{{ messages[0] | tojson }}{% endgeneration %}{{ tools[0] }}"
    assert ChatTemplate(source, VOCABULARY).render(CHAT, tools=["!"]) == '<s>{"role": "user", "content": "é <b>"}!'


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "did not finish"),
        pytest.param(
            "{{ ('a' * 2 ** 30) | length }}",
            "too much memory",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit"),
        ),
    ],
)
def test_a_bad_template_is_stopped_and_the_next_chat_is_served(source, words):
    template = ChatTemplate(f"{{% if messages %}}{source}{{% endif %}}fine", VOCABULARY, seconds=1.5)
    with pytest.raises(InputError, match=words):
        template.render(CHAT)
    assert template.render([]) == "fine"
