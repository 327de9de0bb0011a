"""Asks any server with OpenAI's completions or chats for text, such as vLLM or llama.cpp."""

from functools import partial

from tritonproof.core.chat import Chat
from tritonproof.core.generation import (
    TRIAL_SETTINGS,
    EngineFeatures,
    Generation,
    GenerationDefaults,
)
from tritonproof.core.rounds import attempt
from tritonproof.decoding.settings import Settings
from tritonproof.runners.external_engine import TRIAL_PROMPT, ExternalGenerator
from tritonproof.runners.openai_http import NoEndpoint, OpenAiHttp
from tritonproof.runners.openai_routes import ChatCompletions, Completions, Route


class OpenAiGenerator(ExternalGenerator):
    """Sends chats to the chat endpoint, and texts there too if the server has no other."""

    def __init__(self, http: OpenAiHttp, model: str, defaults: GenerationDefaults) -> None:
        super().__init__(model, defaults)
        self._chats = ChatCompletions(http, model, defaults)
        self._texts: Route = Completions(http, model, defaults)
        # Any other refusal of a chat is a fault, which the probes will show.
        has_chat = defaults.chat and _exists(self._chats)
        if has_chat and not _exists(self._texts):
            self._texts = self._chats
        self._first_answer()
        self._texts.learn()
        if has_chat and self._texts is not self._chats:
            self._chats.learn()
        limits = [self._texts.most_logprobs, self._chats.most_logprobs]
        features = EngineFeatures(
            context=http.stated_context(model),
            most_logprobs=min(filter(None, limits), default=0),
            lacks=self._texts.lacks,
            finish_reasons=True,
            chat=has_chat,
            only_chat=self._texts is self._chats,
        )
        self._adopt(features)

    def _complete(self, prompt: str, settings: Settings) -> Generation:
        return self._texts.ask(prompt, settings)

    def _answer_chat(self, chat: Chat, settings: Settings) -> Generation:
        return self._chats.ask(chat, settings)


def _exists(route: Route) -> bool:
    return not isinstance(attempt(partial(route.ask, TRIAL_PROMPT, TRIAL_SETTINGS)), NoEndpoint)
