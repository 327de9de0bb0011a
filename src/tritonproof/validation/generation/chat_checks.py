"""Checks the chat endpoint: its template, its tools, its JSON and its streams."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from tritonproof.core.chat import Chat, Json, user_turn
from tritonproof.core.check_names import CheckName
from tritonproof.core.generation import TRIAL_SETTINGS, GenerationRequest
from tritonproof.core.results import CheckResult, Unaccounted
from tritonproof.core.rounds import Round, ask
from tritonproof.decoding.settings import Settings
from tritonproof.errors import RequestFailed
from tritonproof.tasks.generation import chat_probes
from tritonproof.tasks.generation.chat_template import TemplateRefuses
from tritonproof.validation.checks import CheckContext
from tritonproof.validation.comparison import describe_failure
from tritonproof.validation.generation.checks import GenerationCheck
from tritonproof.validation.generation.streams import both_ways

_OWN_EXAMPLES = 3
_ANSWER_TOKENS = 24
# Enough for a call, or for JSON of the probes' schemas, however it is spaced.
_CONSTRAINED_TOKENS = 96


class _ChatCheck(GenerationCheck):
    def applies(self, context: CheckContext) -> bool:
        has_chat = self.session.comparator.features.chat
        return has_chat and self.name not in context.run.standard.ignored

    def _settings(self, chat: Chat) -> Settings:
        is_long = chat.is_constrained or "tools" in chat.fields
        most = _CONSTRAINED_TOKENS if is_long else _ANSWER_TOKENS
        return replace(self.session.scored, stop=(), min_new_tokens=0, max_new_tokens=most)

    def _requests(self, conversations: Iterable[Json]) -> list[GenerationRequest]:
        """Leave out those that the template refuses, or that the engine has no room for."""
        template = self.session.task.chat_template
        assert template
        requests = []
        for fields in conversations:
            with suppress(TemplateRefuses):
                chat = template.chat(fields)
                settings = self._settings(chat)
                if len(chat.ids) + settings.max_new_tokens <= self.session.probes.space.context:
                    requests.append(GenerationRequest((chat,), settings))
        return requests

    def _refusal(self, request: GenerationRequest) -> str | None:
        """Say why the engine refuses a feature, which nothing obliges it to have."""
        try:
            ask(self.session.client, replace(request, settings=TRIAL_SETTINGS))
        except RequestFailed as error:
            # A server's own error is a crash, and no refusal.
            return (
                describe_failure(error) if str(error).startswith(("HTTP 4", "HTTP 501")) else None
            )
        return None

    def _compare_feature(
        self, context: CheckContext, feature: str, about: str, requests: list[GenerationRequest]
    ) -> CheckResult:
        """Compare those that the engine takes, whole and in a stream."""
        refusals = list(map(self._refusal, requests))
        taken = [each for each, refusal in zip(requests, refusals, strict=True) if not refusal]
        gaps = [f"{feature} of a kind that the engine refuses"] if any(refusals) else []
        if not taken:
            why = next(filter(None, refusals), "no such prompt fits in its context")
            return CheckResult(self.name, "skipped", why, untested=(feature,))
        rounds = [Round([each]) for each in taken]
        if "stream" not in context.run.standard.ignored:
            rounds.append(both_ways(taken[-1].prompts[0], taken[-1].settings))
        result = context.compare_rounds(self.name, about, rounds)
        if result.status != "fail" and result.compared < sum(len(r.requests) for r in rounds):
            gaps.append(f"{feature} that the model did not finish in {_CONSTRAINED_TOKENS} tokens")
        return replace(result, untested=tuple(gaps))


class TemplateCheck(_ChatCheck):
    """Holds the engine's prompt for some messages to the one that transformers makes."""

    name = CheckName.CHAT

    def run(self, context: CheckContext) -> CheckResult:
        prompts = (example.prompt for example in self.session.examples[:_OWN_EXAMPLES])
        own = [user_turn(each) for each in prompts if isinstance(each, str)]
        requests = self._requests([*chat_probes.CONVERSATIONS, *own])
        about = "messages with and without a system's, in several turns and in other scripts"
        result = context.compare(self.name, about, requests)
        if result.status == "skipped":
            why = "nothing in the engine's answers to messages could be compared"
            return replace(result, unaccounted=(Unaccounted(self.name, why),))
        return result


class ToolsCheck(_ChatCheck):
    """Tools reach the prompt as the template says, and a call that is required fits its schema."""

    name = CheckName.TOOLS
    needs = ("reference", "no-failure")

    def run(self, context: CheckContext) -> CheckResult:
        template = self.session.task.chat_template
        assert template
        requests = self._requests(chat_probes.WITH_TOOLS)
        offer = chat_probes.WITH_TOOLS[0]
        with suppress(TemplateRefuses):
            if template.chat(offer).ids != template.chat({"messages": offer["messages"]}).ids:
                about = "tools that are offered, answered and required"
                return self._compare_feature(context, "calls of tools", about, requests)
        return CheckResult(self.name, "skipped", "the model's template takes no tools")


class JsonCheck(_ChatCheck):
    """An answer fits the schema of its `response_format`."""

    name = CheckName.RESPONSE_FORMAT
    needs = ("reference", "no-failure")

    def run(self, context: CheckContext) -> CheckResult:
        requests = self._requests(chat_probes.WITH_SCHEMAS)
        return self._compare_feature(context, "answers in JSON", "they fit their schema", requests)


class StreamsCheck(_ChatCheck):
    """A streamed answer equals the whole one, in its text, its finish reason and its usage."""

    name = CheckName.STREAMS
    needs = ("reference", "no-failure")

    def applies(self, context: CheckContext) -> bool:
        features = self.session.comparator.features
        return features.finish_reasons and "stream" not in context.run.standard.ignored

    def run(self, context: CheckContext) -> CheckResult:
        session = self.session
        rounds = [both_ways(session.examples[0].prompt, session.probes.short_settings)]
        if session.comparator.features.chat:
            requests = self._requests(chat_probes.STREAMED)
            rounds += [both_ways(each.prompts[0], each.settings) for each in requests]
        result = context.compare_rounds(self.name, "a stream gives the whole answer", rounds)
        if (
            result.status == "pass"
            and ask(session.client, rounds[0].requests[1])[0].token_count is None
        ):
            return replace(result, untested=("the usage of a stream, which the engine leaves out",))
        return result
