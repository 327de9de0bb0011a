"""Stand-ins for engines that speak OpenAI's protocol: HTTP on loopback, around a torch model."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers


class Refusal(Exception):
    """Its arguments are an HTTP status and a message."""


class Vllm:
    """Follows vllm/entrypoints/openai/completion/serving.py of vllm-project/vllm.

    Its logprobs are the model's own, and its penalty falls on the prompt too.
    """

    max_model_len = 400
    lists_its_limit = True
    penalises_prompt = True
    ends_streams = True

    def __init__(self, folder, **changes):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.requests = []
        vars(self).update(changes)

    def admit(self, request, size):
        if size + request["max_tokens"] > self.max_model_len:
            raise Refusal(
                400, f"This model's maximum context length is {self.max_model_len} tokens."
            )

    def logits(self, ids):
        with torch.no_grad():
            return self.model(torch.tensor([ids])).logits[0]

    def reported(self, raw, adjusted):
        return raw

    def name(self, token, request):
        if request.get("return_tokens_as_token_ids"):
            return f"token_id:{token}"
        return self.tokenizer.decode([token])

    def position(self, token, logits, request):
        logprobs = logits.log_softmax(0).clamp(min=-9999)
        listed = [token, *logprobs.topk(request["logprobs"]).indices.tolist()]
        top = {self.name(each, request): float(logprobs[each]) for each in listed}
        return self.name(token, request), float(logprobs[token]), top

    def with_extras(self, choice, request, ids, tokens):
        """An echo leaves the prompt's text out when token ids are asked for."""
        if request.get("return_token_ids"):
            return choice | {"token_ids": tokens, "prompt_token_ids": ids}
        return choice | {"text": request["prompt"] * request.get("echo", 0) + choice["text"]}

    def decode(self, ids, request):
        """Yield each token, with the logits that are reported for it."""
        random = torch.Generator().manual_seed(request.get("seed") or 0)
        penalty = request.get("repetition_penalty", 1)
        tokens = []
        ends = set(torch.tensor(self.model.generation_config.eos_token_id).ravel().tolist())
        while len(tokens) < request["max_tokens"] and not ends.intersection(tokens):
            raw = self.logits(ids + tokens)[-1]
            scores = raw.clone()
            seen = ids * self.penalises_prompt + tokens
            scores[seen] = torch.where(raw[seen] < 0, raw[seen] * penalty, raw[seen] / penalty)
            scores /= request["temperature"] or 1
            values, order = scores.sort(descending=True)
            top_k = request.get("top_k", -1) if request["temperature"] else 1
            chances = values[: top_k if top_k > 0 else None].softmax(0)
            chances[chances.cumsum(0) - chances >= request.get("top_p", 1)] = 0
            tokens.append(int(order[torch.multinomial(chances, 1, generator=random)]))
            yield tokens[-1], self.reported(raw, scores)

    def generate(self, ids, request):
        self.admit(request, len(ids))
        steps = []
        for step in self.decode(ids, request):
            steps.append(step)
            tokens = [token for token, _ in steps]
            text = self.tokenizer.decode(tokens, skip_special_tokens=True)
            if stop := next((each for each in request.get("stop", ()) if each in text), None):
                text = text.partition(stop)[0]
                break
        return steps, tokens, text

    def prompt_of(self, request):
        messages = json.loads(json.dumps(request["messages"]))
        for call in (call for each in messages for call in each.get("tool_calls", ())):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return self.tokenizer.apply_chat_template(
            messages, tools=request.get("tools"), add_generation_prompt=True, return_dict=False
        )

    def value_for(self, schema):
        if "properties" in schema:
            return {name: self.value_for(each) for name, each in schema["properties"].items()}
        return schema.get("enum", [True])[0]

    def constrained(self, request):
        """Stands for a grammar, which would lead the model to some such message."""
        if wanted := request.get("response_format"):
            return {"content": json.dumps(self.value_for(wanted["json_schema"]["schema"]))}
        if request.get("tool_choice") != "required":
            return None
        tool = request["tools"][0]["function"]
        arguments = json.dumps(self.value_for(tool["parameters"]))
        return {"tool_calls": [{"function": {"name": tool["name"], "arguments": arguments}}]}

    def chat(self, request):
        ids = self.prompt_of(request)
        request = request | {"logprobs": request.get("top_logprobs", 0)}
        steps, tokens, text = self.generate(ids, request)
        forced = self.constrained(request)
        is_cut = len(tokens) == request["max_tokens"] and not forced
        choice = {"message": forced or {"content": text}}
        choice["finish_reason"] = "length" if is_cut else "stop"
        if request["logprobs"]:
            rows = (self.position(*step, request) for step in steps)
            content = [
                {
                    "token": token,
                    "logprob": logprob,
                    "top_logprobs": [{"token": name, "logprob": top[name]} for name in top],
                }
                for token, logprob, top in rows
            ]
            choice["logprobs"] = {"content": content}
        usage = {"prompt_tokens": len(ids), "completion_tokens": len(tokens)}
        answer = {"choices": [choice], "usage": usage}
        return answer | {"prompt_token_ids": ids} if request.get("return_token_ids") else answer

    def chunks(self, answer):
        [choice] = answer["choices"]
        return [answer | {"choices": [choice | {"delta": choice.get("message")}]}]

    def complete(self, request):
        ids = self.tokenizer.encode(request["prompt"])
        steps, tokens, text = self.generate(ids, request)
        choice = {"text": text}
        if request.get("logprobs"):
            rows = [self.position(*step, request) for step in steps]
            rows = self.echoed(ids, request) + rows if request.get("echo") else rows
            columns = ("tokens", "token_logprobs", "top_logprobs")
            choice["logprobs"] = dict(zip(columns, zip(*rows, strict=True), strict=True))
        usage = {"prompt_tokens": len(ids), "completion_tokens": len(tokens)}
        return {"choices": [self.with_extras(choice, request, ids, tokens)], "usage": usage}

    def echoed(self, ids, request):
        scored = zip(ids[1:], self.logits(ids), strict=False)
        return [
            (self.name(ids[0], request), None, None),
            *(self.position(*s, request) for s in scored),
        ]


class Sglang(Vllm):
    """Follows python/sglang/srt of sgl-project/sglang.

    layers/sampler.py takes logprobs after penalties and temperature. In sampling/penaltylib,
    repetition_penalty.py counts only output tokens. entrypoints/openai/utils.py writes the bytes of
    a part of a character as Latin-1.
    """

    penalises_prompt = False

    def reported(self, raw, adjusted):
        return adjusted

    def name(self, token, request):
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        if "\ufffd" not in (text := self.tokenizer.decode([token])):
            return text
        byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        piece = self.tokenizer.convert_ids_to_tokens(token)
        return bytes(map(byte_of.get, piece)).decode("latin-1")

    def with_extras(self, choice, request, ids, tokens):
        return super().with_extras(choice, request | {"return_token_ids": False}, ids, tokens)


class TritonFrontend(Vllm):
    """Follows python/openai/openai_frontend of triton-inference-server/server.

    schemas/openai.py forbids unknown fields and caps logprobs at 5. engine/utils/triton.py sorts
    each position by rank, and names the first as its token.
    """

    lists_its_limit = False
    FIELDS = frozenset(
        "model prompt echo logprobs max_tokens min_tokens seed stop stream stream_options "  # noqa: SIM905
        "temperature top_p messages top_logprobs tools tool_choice".split()
    )

    def admit(self, request, size):
        if request.keys() - self.FIELDS or request.get("logprobs", 0) > 5:
            raise Refusal(422, "Extra inputs are not permitted, or logprobs is above 5")
        if size >= self.max_model_len:
            raise Refusal(
                500, f"It is longer than the maximum model length of {self.max_model_len}"
            )
        request["max_tokens"] = min(request["max_tokens"], self.max_model_len - size)

    def position(self, token, logits, request):
        logprobs = logits.log_softmax(0)
        listed = {token, *logprobs.topk(request["logprobs"]).indices.tolist()}
        ranked = sorted(listed, key=lambda each: -logprobs[each])
        top = {self.name(each, request): float(logprobs[each]) for each in ranked}
        return self.name(ranked[0], request), float(logprobs[ranked[0]]), top

    def echoed(self, ids, request):
        return []


class TextOnly(Vllm):
    """Follows `transformers serve`, which refuses logprobs."""

    def admit(self, request, size):
        if "logprobs" in request:
            raise Refusal(422, "unexpected field")


@contextmanager
def listening(respond):
    """Serve HTTP on loopback. `respond` gets a request's body, and returns a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            try:
                status, text = respond(body)
            except Refusal as refusal:
                status, text = refusal.args
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def serving(engine):
    """Serve the engine as 'm', and yield the options that point tritonproof at it."""
    lock = threading.Lock()

    def respond(body):
        if not body:
            limit = {"max_model_len": engine.max_model_len} if engine.lists_its_limit else {}
            return 200, json.dumps({"data": [{"id": "m", **limit}]})
        request = json.loads(body)
        with lock:
            engine.requests.append(request)
            answer = engine.chat(request) if "messages" in request else engine.complete(request)
        if not request.get("stream"):
            return 200, json.dumps(answer)
        events = [*map(json.dumps, engine.chunks(answer)), *["[DONE]"] * engine.ends_streams]
        return 200, "".join(f"data: {event}\n\n" for event in events)

    with listening(respond) as url:
        yield {"url": f"{url}/v1", "server": {"protocol": "openai"}}
