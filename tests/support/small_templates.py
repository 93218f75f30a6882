"""Chat templates that are short enough to read, and the labels that a build gives with one."""

from gpucache import CachedDataset
from tests.support.data import build
from tests.support.templates import assistant, marked, tokenizer_for, user

TWO = [user("Grass?"), assistant("Green."), user("Snow?"), assistant("White.")]


def template(turn="<|s|>{{ m.role }} {{ m.content }}<|e|>", prompt="<|s|>assistant ", otherwise=""):
    turns = "{% for m in messages %}" + turn + "{% endfor %}"
    return turns + "{% if add_generation_prompt %}" + prompt + "{% else %}" + otherwise + "{% endif %}"


def labels(folder, jinja, messages, row=(), **options):
    tokenizer = tokenizer_for(jinja)
    cache = build(folder, [{"messages": messages, **dict(row)}], model=tokenizer, overwrite=True, **options)
    (item,) = CachedDataset(cache)
    return marked(tokenizer, item["input_ids"].tolist(), (item["labels"] != -100).tolist())


PLAIN = template()
SWITCHED = template(
    "<|s|>{{ m.role }} {{ '<think></think>' if m.role == 'assistant' and enable_thinking is false }}"
    "{{ m.content }}<|e|>",
    "<|s|>assistant {{ '<think></think>' if enable_thinking is false }}",
)
WITH_TOOLS = "{{ tools | tojson if tools }}" + template(
    "<|s|>{{ m.role }} {{ m.content if m.content is string else m.content | tojson if m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}<|e|>"
)
