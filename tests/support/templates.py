"""The real chat templates in TRL's wheel, conversations for them, and small tokenizers that suit them."""

import importlib.util
import re
from pathlib import Path

from tests.support import models

_trl = importlib.util.find_spec("trl")  # not imported, which would take seconds
FOLDER = Path(_trl.origin).parent / "chat_templates" if _trl else None
ORIGINALS = (
    sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem) if _trl else []
)

_TOKEN = re.compile(
    r"<[|\uff5c][^<>\s'\"]+>|<[a-z_]+\|>|<(?:start|end)_of_\w+>|</s>|</assistant>|\[/?[A-Z_]{4,}\]"
)

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "Forecasts.",
            "parameters": {
                "type": "object",
                "properties": {
                    "city": {"type": "string", "description": "Where."},
                    "days": {"type": "integer", "description": "How long.", "maximum": 7},
                },
                "required": ["city"],
            },
        },
    }
]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **keys):
    return {"role": "assistant", "content": text, **keys}


def call(city, number=1):
    function = {"name": "get_weather", "arguments": {"city": city, "days": 3}}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(text, number=1):
    return {"role": "tool", "name": "get_weather", "tool_call_id": f"call0000{number}", "content": text}


def reasoned(text, reasoning):
    return assistant(text, reasoning_content=reasoning, thinking=reasoning)


CONVERSATIONS = {
    "single": [user("Colour of grass?"), assistant("Green.")],
    "multi": [user("Colour of grass?"), assistant("Green."), user("And snow?"), assistant("White.")],
    "system": [
        {"role": "system", "content": "Be terse."},
        *(user("Colour of grass?"), assistant("Green."), user("And snow?"), assistant("White.")),
    ],
    "reasoning": [
        user("3+4?"),
        reasoned("Seven.", "Add them."),
        user("Twice?"),
        reasoned("Fourteen.", "Double."),
    ],
    "tool": [
        *(user("Rain in Oslo?"), assistant("", tool_calls=[call("Oslo")]), result("Drizzle")),
        *(assistant("A little."), user("Thanks!"), assistant("Welcome.")),
    ],
    "parallel tools": [
        *(user("Oslo or Rome?"), assistant("", tool_calls=[call("Oslo"), call("Rome", 2)])),
        *(result("Drizzle"), result("Sunshine", 2), assistant("The second.")),
    ],
}


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(template):
    """It has the template's control tokens, and an end token of its own."""
    tokenizer = models.tokenizer(["</s>", *sorted(set(_TOKEN.findall(template)))], chat_template=template)
    tokenizer.eos_token = "</s>"
    return tokenizer


def as_parts(messages):
    return [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]


def stock_call(tokenizer, messages, **options):
    """The form of the messages that the template takes, and its text. None if it takes neither."""
    for form in (messages, as_parts(messages)):
        try:
            text = tokenizer.apply_chat_template(form, tokenize=False, **options)
        except Exception:
            continue
        if messages[-1]["content"] in text:
            return form, text
    return None


def marked(tokenizer, ids, supervised):
    """The text of the tokens, with ⟦ and ⟧ around those that are supervised."""
    text = "".join(
        f"⟦{tokenizer.decode([token])}⟧" if flag else tokenizer.decode([token])
        for token, flag in zip(ids, supervised, strict=True)
    )
    return text.replace("⟧⟦", "")
