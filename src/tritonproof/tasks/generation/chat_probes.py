"""The conversations with which a chat endpoint is probed, as fields of OpenAI's request."""

from tritonproof.core.chat import Json, user_turn


def _turns(*texts: str, system: str | None = None) -> Json:
    roles = ("user", "assistant")
    messages = [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]
    opening = [{"role": "system", "content": system}] if system else []
    return {"messages": opening + messages}


def _object(**properties: Json) -> Json:
    required = list(properties)
    return {"type": "object", "properties": properties, "required": required} | {
        "additionalProperties": False
    }


def _shaped(question: str, schema: Json) -> Json:
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return user_turn(question) | {"response_format": wanted}


SHORT_ANSWER = user_turn("Reply with one word: what colour is snow?")
_IN_CHINESE = user_turn("请用中文重复这句话：你好，世界 🌍")

CONVERSATIONS = (
    user_turn("What is the capital of France?"),
    _turns("Name a fruit.", system="You answer in capital letters, and never at length."),
    _turns("My dog is Bo.", "Hello to Bo!", "He is three.", "So young.", "Who is three?"),
    _turns("Add 2 and 5.", "7", "Now double it.", system="You are a patient teacher."),
    _IN_CHINESE,
    _turns("Привет! مرحبا नमस्ते", system="Отвечай коротко."),
    # Templates differ in what they trim and escape.
    user_turn("  Mend this:\n\n\tif a < b && c:\n\t\tprint('{{ x }}')\n"),
    SHORT_ANSWER,
)
STREAMED = (SHORT_ANSWER, _IN_CHINESE)

# Every value comes from a short list, so that even a weak model comes to an end.
_CITY = {"type": "string", "enum": ["Oslo", "Lima"]}
_FUNCTION: Json = {
    "name": "get_weather",
    "description": "Give the weather in a city.",
    "parameters": _object(city=_CITY),
}
_OFFER = user_turn("What is the weather in Oslo?")
_OFFER["tools"] = [{"type": "function", "function": _FUNCTION}]
# Mistral's template wants an id of nine characters.
_CALL_ID = "call00001"
_CALL = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
_ANSWERED = [
    *_OFFER["messages"],
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _CALL}],
    },
    {"role": "tool", "tool_call_id": _CALL_ID, "content": "Snow, at minus four."},
]
# OpenAI's contract holds a call to its schema only if the function is strict.
_STRICT = {"type": "function", "function": {**_FUNCTION, "strict": True}}
_REQUIRED = _OFFER | {"tools": [_STRICT], "tool_choice": "required"}
WITH_TOOLS = (_OFFER, _OFFER | {"messages": _ANSWERED}, _REQUIRED)

# Neither question asks for JSON, so that only the engine can bring it about.
WITH_SCHEMAS = (
    _shaped("Is snow white?", _object(yes={"type": "boolean"})),
    _shaped("Name a cold city.", _object(city=_CITY, cold={"type": "boolean"})),
)
