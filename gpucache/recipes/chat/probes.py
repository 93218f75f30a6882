"""Made-up turns for finding out how a template behaves. Each text is a character for private use."""

from gpucache.sources.example import Turn

STAND_INS = {"system": "\uf8f0", "user": "\uf8f1", "assistant": "\uf8f2", "tool": "\uf8f3"}
FUNCTION, ARGUMENT, THOUGHT, OTHER = "\uf8f4", "\uf8f5", "\uf8f6", "\uf8f7"
NUMBER = 86421357
ANY_STAND_IN = "[\uf8f0-\uf8f7]"

_CALL_ID = "call00001"  # Mistral's templates insist on nine characters
_PARAMETERS = {
    "type": "object",
    "properties": {"x": {"type": "string", "description": "x"}},
    "required": ["x"],
}
TOOL = {"type": "function", "function": {"name": "f", "description": "f", "parameters": _PARAMETERS}}
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": FUNCTION, "arguments": {"x": ARGUMENT}}}

SYSTEM = Turn("system", (STAND_INS["system"],))
USER = Turn("user", (STAND_INS["user"],))
ANSWER = Turn("assistant", (STAND_INS["assistant"],))
RESULT = Turn("tool", (STAND_INS["tool"],), fields={"name": FUNCTION, "tool_call_id": _CALL_ID})
CALL = Turn("assistant", ("",), fields={"tool_calls": [_CALL]})
REASONED_ANSWER = ANSWER._replace(fields={"reasoning_content": THOUGHT, "thinking": THOUGHT})
# These only keep a conversation going, and are never looked for.
OPENING = Turn("system", (OTHER,))
OTHER_USER = Turn("user", (OTHER,))
OTHER_ANSWER = Turn("assistant", (OTHER,))

# For each role, the shortest conversation that shows it. Each needs only the roles before it.
ENDING_WITH = {
    "user": (USER,),
    "assistant": (USER, ANSWER),
    "system": (SYSTEM, USER),
    "tool": (USER, CALL, RESULT),
}
