"""Chats, tools, JSON and streams, on stand-ins whose faults no real engine can be given."""

import json
import socket
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import log_softmax, rel_entr

import tritonproof
from tests.support import chat_model
from tests.support.openai_engines import Refusal, TritonFrontend, Vllm, serving
from tritonproof.core.chat import Chat, ToolCall, Turn
from tritonproof.core.generation import Generation
from tritonproof.data.chats import read_chat
from tritonproof.data.json_files import read_json
from tritonproof.data.records import Record
from tritonproof.deployments import deployment_on
from tritonproof.serving import openai
from tritonproof.spec import ServerSpec
from tritonproof.tasks.generation import chat_probes
from tritonproof.tasks.generation.chat_template import ChatTemplate
from tritonproof.triton.endpoint import parse_url
from tritonproof.triton.http import Http
from tritonproof.validation.generation import turns
from tritonproof.validation.generation.divergence import divergence

slow = pytest.mark.slow
CASE = "tritonproof-reports/m/case-1.npz"
QUICK = {"max_new_tokens": 4, "long_prompt_tokens": 0}


@pytest.fixture(scope="module")
def chatter(workshop, tmp_path_factory):
    return chat_model.save(workshop, tmp_path_factory.mktemp("chatter"))


def validate(engine, model, **options):
    with serving(engine) as place:
        report = tritonproof.validate("m", reference=model, task_options=QUICK, **place, **options)
        if report.exit_code == 1:
            assert tritonproof.replay(CASE, **place).verdict == "fail"
    return report


class OnlyChat(TritonFrontend):
    def complete(self, request):
        raise Refusal(404, "Not Found")


class WithoutTools(Vllm):
    def prompt_of(self, request):
        return super().prompt_of(request | {"tools": None})


class WithoutGrammar(Vllm):
    def constrained(self, request):
        return None if "response_format" in request else super().constrained(request)


class WithOtherArguments(Vllm):
    def value_for(self, schema):
        return "Paris" if "enum" in schema else super().value_for(schema)


class AlwaysStopping(Vllm):
    def chunks(self, answer):
        choice = answer["choices"][0] | {"finish_reason": "stop"}
        return super().chunks(answer | {"choices": [choice]})


@slow
def test_server_that_offers_only_chat_is_validated(chatter):
    report = validate(OnlyChat(chatter, max_model_len=768), chatter)
    assert report.verdict == "pass", str(report)
    assert "The engine takes only messages, so each prompt was sent as a user's." in report.notes
    wrong = OnlyChat(chatter, max_model_len=768)
    wrong.model.model.layers[1].mlp.down_proj.weight.data[3, 5] += 0.05
    assert validate(wrong, chatter).exit_code == 1


@slow
@pytest.mark.parametrize(
    ("kind", "check", "words"),
    [
        (WithoutTools, "tools", "The tools do not reach the prompt"),
        (WithOtherArguments, "tools", "'Paris' is not one of"),
        (WithoutGrammar, "response-format", "its answer is not JSON"),
        (AlwaysStopping, "streams", "in a stream, its finish reason is 'stop'"),
    ],
)
def test_fault_of_a_feature_fails_its_check_alone(chatter, kind, check, words):
    report = validate(kind(chatter, max_model_len=768), chatter)
    assert [each["name"] for each in report.checks if each["status"] == "fail"] == [check]
    assert words in str(report), str(report)


@slow
@pytest.mark.parametrize("mistake", ["no_generation_prompt", "lost_system"])
def test_template_mistake_is_named_from_the_count_and_the_logprobs(chatter, mistake):
    engine = TritonFrontend(chatter, max_model_len=768)
    engine.tokenizer.chat_template, words = chat_model.WRONG_TEMPLATES[mistake]
    assert words in validate(engine, chatter).diagnosis["reason"]


@slow
def test_our_export_is_sent_chats_as_finished_prompts(chatter):
    turns = [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Good day"}]
    Path("chats.json").write_text(json.dumps([{"id": "a", "conversations": turns}]))
    options = QUICK | {"probed_token_ids": 0}
    report = tritonproof.check(chatter, data="chats.json", task_options=options)
    assert (report.verdict, report.examples) == ("pass", 1), str(report)
    assert "clients must apply the chat template" in str(report)


ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
SHAREGPT = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]


@pytest.mark.parametrize(
    ("row", "target"),
    [
        ({"messages": [*ASKED, {"role": "assistant", "content": "So.", "weight": 1}]}, "So."),
        ({"conversations": [{"from": "system", "value": "Be brief."}, *SHAREGPT]}, "So."),
        ({"conversations": SHAREGPT, "system": "Be brief.", "tools": ""}, "So."),
        ({"data": [{"payload": [{"model": "m", "messages": ASKED, "max_tokens": 9}]}]}, None),
    ],
)
def test_each_layout_of_a_chat_gives_the_same_messages(row, target):
    Path("chats.jsonl").write_text(json.dumps(row))
    [record] = read_json(Path("chats.jsonl"))
    assert read_chat(record) == ({"messages": ASKED}, target)


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([{"role": "robot", "content": "Hi"}], "the role 'robot' is unknown"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "not text"),
        ([{"role": "assistant", "content": "Hi"}], "nothing is asked"),
        ("Hi", "must be a list"),
        ([{"role": "assistant", "tool_calls": [3]}], "an object with a 'name'"),
    ],
)
def test_chat_that_cannot_be_sent_is_refused_with_its_line(messages, words):
    Path("chats.jsonl").write_text(json.dumps({"messages": messages}))
    with pytest.raises(tritonproof.InputError, match=f"chats.jsonl:1.*{words}"):
        read_chat(*read_json(Path("chats.jsonl")))


def test_call_that_comes_back_as_text_is_a_fault_only_if_the_model_wrote_it_rightly(chatter):
    import transformers

    template = ChatTemplate(transformers.AutoTokenizer.from_pretrained(chatter))
    chat = template.chat(chat_probes.WITH_TOOLS[0])
    proper = '<call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</call>'
    problems = [
        turns.unparsed_call(template, chat, Generation(text, turn=Turn(), finish_reason="stop"))
        for text in (proper, proper.removesuffix("</call>"))
    ]
    assert ["came back as text" in problems[0], problems[1]] == [True, None]
    parsed = Generation("", turn=Turn(tool_calls=(ToolCall("get_weather", '{"city":"Oslo"}'),)))
    assert turns.holds_text(parsed, proper)
    for other in (proper.replace("Oslo", "Lima"), proper.replace('"}', '", "n": 1}'), proper * 2):
        assert not turns.holds_text(parsed, other)
    in_xml = Generation("", turn=Turn(tool_calls=(ToolCall("go", '{"lat": 40.712776}'),)))
    assert turns.holds_text(in_xml, "<function=go><parameter=lat>40.712776</parameter>")


def test_calls_and_tools_of_a_data_set_are_sent_as_the_api_takes_them():
    call = {"name": "f", "arguments": {"a": 1, "b": None}}
    turns = [("human", "Go"), ("function_call", [call]), ("observation", "Done")]
    row = {"conversations": [{"from": role, "value": value} for role, value in turns]}
    row |= {"tools": [{"name": "f", "parameters": {"properties": {"a": {}, "b": None}}}]}
    row |= {"response_format": {"type": "text", "json_schema": None}, "tool_choice": "None"}
    fields, _ = read_chat(Record.of(row, "row"))
    _, asking, result = fields["messages"]
    assert asking["tool_calls"][0]["function"]["arguments"] == '{"a": 1}'
    assert result["tool_call_id"] == asking["tool_calls"][0]["id"]
    assert fields["tools"][0]["function"]["parameters"] == {"properties": {"a": {}}}
    assert not Chat(json.dumps(fields), (), "").is_constrained


@pytest.mark.parametrize(
    "field",
    [
        {"tools": [{"type": "web_search"}]},
        {"tool_choice": {"type": "allowed_tools"}},
        {"response_format": ["json"]},
        {"response_format": {"json_schema": {"schema": {"type": "dict"}}}},
    ],
)
def test_field_of_a_request_that_cannot_be_judged_is_refused(field):
    with pytest.raises(tritonproof.InputError, match=r"^row: "):
        read_chat(Record.of({"messages": ASKED, **field}, "row"))


def test_against_another_server_the_text_itself_is_read(chatter):
    class Lying(TritonFrontend):
        def chat(self, request):
            answer = super().chat(request | {"max_tokens": 4})
            answer["choices"][0]["message"]["content"] = "Something else"
            return answer

    with serving(Lying(chatter)) as place, openai.attach(place["url"], ServerSpec()) as server:
        deployment = deployment_on(server, "m", None)
        with pytest.raises(tritonproof.InputError, match="not what its tokens spell"):
            deployment.connect_tensors(purpose="chat")


def test_json_that_the_token_limit_cuts_short_is_no_fault_and_no_evidence():
    chat = Chat(json.dumps(chat_probes.WITH_SCHEMAS[0]), (), "")
    cut, ended = (
        turns.constraint_differences(chat, Generation('{"yes": ', finish_reason=reason))
        for reason in ("length", "stop")
    )
    assert (cut, [each.passed for each in ended]) == ([], [False])


def test_reasoning_that_an_engine_parses_out_is_still_held_to_the_text():
    written = "<think>\nIt is cold.\n</think>\n\nWhite."
    assert turns.holds_text(Generation("White.", turn=Turn("It is cold.")), written)
    assert not turns.holds_text(Generation("", turn=Turn("It is cold. White.")), written)
    wrong = Generation("Black.", turn=Turn("It is cold."))
    assert not turns.holds_text(wrong, written)
    assert turns.with_reasoning(wrong, written) == written.replace("White", "Black")


def test_divergence_is_scipys_over_whole_lists_and_less_over_short_ones():
    logits = torch.randn(2, 20, 50, generator=torch.Generator().manual_seed(0)).double().numpy()
    p, q = log_softmax(logits, axis=-1)
    whole = rel_entr(np.exp(p), np.exp(q)).sum(axis=1)
    assert divergence(p, q) == pytest.approx(whole)
    assert (divergence(p[:, :5], q[:, :5]) < whole).all()


def test_connection_that_the_server_closes_as_it_is_reused_is_no_outage():
    def serve(listener):
        for _ in range(2):
            with listener.accept()[0] as connection:
                connection.recv(4096)
                connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok")
                connection.recv(4096)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, args=(listener,), daemon=True).start()
        endpoint = parse_url(f"http://127.0.0.1:{listener.getsockname()[1]}", ServerSpec())
        with closing(Http(endpoint, 10, resends=1)) as http:
            for _ in range(2):
                with http.open("/", None, {}) as reply:
                    assert reply.read() == b"ok"
