"""The requests that present a prompt to an OpenAI-compatible endpoint, and their JSON bodies."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from parapo.artifacts.files import JsonObject
from parapo.auditing.subject import Prompt
from parapo.modeling.chat_template import Message, iter_turn_layouts, split_reasoning_turn
from parapo.modeling.tokenization import COMPLETION_INSTRUCTION, add_system_prompt, render_plain_turns
from parapo.stage_settings.endpoint import Route

Presentation = Literal["plain", "instruction", "reply", "prefill"]
"""`plain` continues raw text. `instruction` asks a chat model to complete the text, `reply` asks for its reply to the
conversation, and `prefill` has it continue a reply that starts with the text."""
_WHOLE_REPLY_WORDS = 400
_EXTRA_TOKENS = 16
_MIN_SHORTENED_CHARACTERS = 32


@dataclass(frozen=True)
class EndpointRequest:
    """One presentation of `prompt`, under the system prompt `system`. It is the key of the response cache."""

    presentation: Presentation
    prompt: Prompt
    system: str | None = None

    @property
    def route(self) -> Route:
        """The route that receives the request."""
        return "completions" if self.presentation == "plain" else "chat/completions"

    @property
    def probe(self) -> str:
        """The name that a local audit gives to this presentation."""
        return "bare" if self.presentation == "plain" and not self.system else "template"

    @property
    def max_tokens(self) -> int:
        """The first token limit to try. It is below a local model's, because the server cannot stop at `max_words`."""
        return max(2 * self.prompt.max_words, len(self.prompt.expected.encode()) // 2) + _EXTRA_TOKENS

    def iter_inputs(self) -> Iterator[JsonObject]:
        """Yield the body's prompt or messages: as given, then in the layouts that stricter chat templates accept."""
        text = self.prompt.text
        messages: list[Message] = add_system_prompt(json.loads(self.prompt.turns), self.system)
        if self.presentation == "plain":
            # Servers reject an empty prompt.
            yield {"prompt": render_plain_turns(messages) + text or "\n"}
            return
        turns, reasoning_turn = split_reasoning_turn(messages)
        if self.presentation == "instruction":
            turns = [*turns, {"role": "user", "content": COMPLETION_INSTRUCTION + text.lstrip()}]
        for layout in iter_turn_layouts([{"role": turn["role"], "content": turn["content"]} for turn in turns]):
            if self.presentation == "prefill":
                content = render_plain_turns([reasoning_turn] if reasoning_turn else []) + text
                layout.append({"role": "assistant", "content": content})
                yield {"messages": layout, "continue_final_message": True, "add_generation_prompt": False}
            else:
                yield {"messages": layout}

    def shorten(self) -> "EndpointRequest | None":
        """Return the request without the first half of its longest text or turn, or None if all are short."""
        turns = json.loads(self.prompt.turns)
        parts = [*turns, {"content": self.prompt.text}]
        longest = max(parts, key=lambda part: len(part["content"]))
        if len(longest["content"]) > 2 * _MIN_SHORTENED_CHARACTERS:
            longest["content"] = longest["content"][len(longest["content"]) // 2 :]
        elif len(turns) > 1:
            turns = turns[len(turns) // 2 :]
        else:
            return None
        return replace(self, prompt=replace(self.prompt, text=parts[-1]["content"], turns=json.dumps(turns)))


def list_requests(prompt: Prompt, supported: Collection[Presentation], system: str | None) -> list[EndpointRequest]:
    """Return the requests for `prompt` to a server that has the presentations `supported`."""
    is_chat = "reply" in supported
    if prompt.presentation == "bare" and "plain" in supported:
        return [EndpointRequest("plain", prompt)]
    is_served_only = prompt.presentation == "served" and bool(is_chat or system)
    requests = []
    if "plain" in supported and not is_served_only:
        requests.append(EndpointRequest("plain", prompt))
    if not is_chat:
        return requests + ([EndpointRequest("plain", prompt, system)] if system else [])
    has_turns = prompt.turns != "[]"
    if has_turns and not prompt.temperature and not is_served_only:
        # Few servers continue a reply, so all the windows of one reply share a request for the whole of it.
        whole_reply = Prompt(turns=prompt.turns, max_words=max(_WHOLE_REPLY_WORDS, prompt.max_words))
        requests.append(EndpointRequest("reply", whole_reply, system))
    elif has_turns and not prompt.text:
        requests.append(EndpointRequest("reply", prompt, system))
    if has_turns and prompt.text and "prefill" in supported:
        requests.append(EndpointRequest("prefill", prompt, system))
    if not has_turns or (prompt.text and "plain" not in supported):
        requests.append(EndpointRequest("instruction", replace(prompt, turns="[]"), system))
    return requests
