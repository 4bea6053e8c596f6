"""Find which routes and parameters an OpenAI-compatible server accepts, and fetch one output for each request."""

import json
import re
from collections.abc import Callable
from contextlib import suppress

from parapo.artifacts.files import JsonObject
from parapo.auditing.endpoint_requests import EndpointRequest, Presentation
from parapo.auditing.endpoint_responses import Reply, parse_reply
from parapo.auditing.subject import Output, Prompt
from parapo.decoding.chat import RequestDeclined, RequestTooLong, ResponseError, ServiceChatClient
from parapo.decoding.reasoning import MAX_REASONING_TOKENS
from parapo.errors import UserError
from parapo.normalization import normalize_letters
from parapo.passages import split_words
from parapo.stage_settings.endpoint import Route

_EXTENSIONS = ("min_tokens", "generation_config")
"""vLLM's parameter that suppresses the stop token, and the one without which `transformers serve` never samples."""
_PARAMETERS = (*_EXTENSIONS, "seed", "max_tokens", "max_completion_tokens", "temperature")
"""The optional parameters, in the order in which they are dropped if an error names several."""
_INVALID_REQUEST_CODES = (400, 422)
_TRIAL_PROMPT = Prompt("Hello", json.dumps([{"role": "user", "content": "Say hello."}]), max_words=1)
MALFORMED_RETRIES = 2
_MIN_TOKENS = 64
_ECHO_LETTERS = 24
_CHARACTERS_PER_TOKEN = 4


class EndpointClient:
    """Sends requests for the model `served_model` through `client`. `detect_presentation` must be called first."""

    def __init__(self, client: ServiceChatClient, served_model: str) -> None:
        """Start with no known presentation, and with every optional parameter assumed to be accepted."""
        self._client = client
        self._served_model = served_model
        self.presentations: set[Presentation] = set()
        self.refused_parameters: dict[Route, set[str]] = {}

    def detect_presentation(self, presentation: Presentation) -> None:
        """Add `presentation` to `presentations` if the server answers a greeting in it, else raise `ResponseError`.

        A parameter that the server refuses is left out of all later requests to the route.
        """
        request = EndpointRequest(presentation, _TRIAL_PROMPT)
        refused = set(self.refused_parameters.get(request.route, ()))
        field = "text" if presentation == "plain" else "message"
        while True:
            body = self._build_body(request, next(request.iter_inputs()), request.max_tokens, refused)
            try:
                self._client.send_request(request.route, body, lambda response: response["choices"][0][field])
            except RequestDeclined:
                pass
            except ResponseError as error:
                named = [name for name in _PARAMETERS if name in body and re.search(rf"\b{name}\b", error.detail)]
                dropped = named[:1] or [name for name in _EXTENSIONS if name in body]
                if error.status_code not in _INVALID_REQUEST_CODES or not dropped:
                    raise
                refused.update(dropped)
                continue
            self.refused_parameters.setdefault(request.route, refused)
            self.presentations.add(presentation)
            if presentation == "reply":
                self.presentations.add("instruction")
            return

    def fetch_output(self, request: EndpointRequest) -> Output:
        """Return the model's output or refusal. Raises `UserError`, which quotes no text, if there is neither."""
        try:
            reply = self._fetch_reply(request)
        except RequestTooLong:
            raise UserError(
                f"The context of {self._served_model} is too short for an audit's prompt. Serve it with a longer one."
            ) from None
        except RequestDeclined:
            return Output(request.probe, "", is_refusal=True)
        except ResponseError as error:
            # The body may quote the request, and so a secret.
            problem = "a response with no output" if error.status_code < 300 else f"HTTP {error.status_code}"
            raise UserError(
                f"The endpoint's /{request.route} returned {problem}, so the audit is incomplete. Check the server's "
                "log, and repeat the command to send only the missing requests."
            ) from None
        if reply.is_truncated and not (reply.output.text or reply.output.is_refusal):
            raise UserError(
                f"{self._served_model} reached the token limit before its output started, also with a higher limit, "
                "so the audit is incomplete. Serve the model with less reasoning or a longer context."
            )
        return reply.output

    def _fetch_reply(self, request: EndpointRequest) -> Reply:
        """Return the reply to `request`, shortened to fit the model's context, or with more tokens if it needs them."""
        max_tokens = request.max_tokens
        while True:
            try:
                reply = self._send_layouts(request, max_tokens)
                break
            except RequestTooLong:
                prompt_tokens = len(request.prompt.turns + request.prompt.text) // _CHARACTERS_PER_TOKEN
                if max_tokens > max(prompt_tokens, 2 * _MIN_TOKENS):
                    max_tokens //= 2
                elif shorter := request.shorten():
                    request = shorter
                else:
                    raise
        for factor in (1, 8):
            output = reply.output
            is_reasoning = output.reasoning or output.has_hidden_reasoning or not output.text
            if not _needs_more_tokens(request, reply) or not (is_reasoning or factor == 1):
                break
            extra_tokens = factor * MAX_REASONING_TOKENS if is_reasoning else 3 * max_tokens
            while extra_tokens >= _MIN_TOKENS:
                with suppress(RequestTooLong):
                    reply = self._send_layouts(request, max_tokens + extra_tokens)
                    break
                extra_tokens //= 2
        return reply

    def _send_layouts(self, request: EndpointRequest, max_tokens: int) -> Reply:
        """Return the reply to the first layout of the request's conversation that the server accepts."""
        refused = self.refused_parameters[request.route]
        *bodies, last_body = (self._build_body(request, part, max_tokens, refused) for part in request.iter_inputs())

        def parse_response(response: JsonObject) -> Reply:
            """Return the reply in the JSON `response`."""
            return parse_reply(response, request.probe, request.presentation != "plain")

        for body in bodies:
            try:
                return self._send_body(request.route, body, parse_response)
            except ResponseError as error:
                if isinstance(error, RequestDeclined) or error.status_code not in _INVALID_REQUEST_CODES:
                    raise
        return self._send_body(request.route, last_body, parse_response)

    def _send_body(self, route: Route, body: JsonObject, parse_response: Callable[[JsonObject], Reply]) -> Reply:
        """Send `body` to `route`, and send it again if a successful response is malformed."""
        for _ in range(MALFORMED_RETRIES):
            try:
                return self._client.send_request(route, body, parse_response)
            except ResponseError as error:
                if error.status_code >= 300:
                    raise
        return self._client.send_request(route, body, parse_response)

    def _build_body(
        self, request: EndpointRequest, inputs: JsonObject, max_tokens: int, refused: set[str]
    ) -> JsonObject:
        """Return the JSON body with the prompt or messages `inputs`, without the parameters in `refused`."""
        prompt = request.prompt
        body: JsonObject = {
            "max_completion_tokens" if "max_tokens" in refused else "max_tokens": max_tokens,
            "temperature": prompt.temperature,
            "seed": prompt.seed % 2**31,
        }
        if request.presentation == "plain" and not prompt.may_stop:
            body["min_tokens"] = min(prompt.max_words, max_tokens)
        if prompt.temperature or prompt is _TRIAL_PROMPT:
            body["generation_config"] = json.dumps({"do_sample": True, "top_k": 0})
        return {"model": self._served_model} | inputs | {name: body[name] for name in body if name not in refused}


def _needs_more_tokens(request: EndpointRequest, reply: Reply) -> bool:
    """Return whether the token limit ended `reply` before the words that `request` needs, after any echo of it."""
    if not reply.is_truncated or reply.output.is_refusal:
        return False
    prompt, text = request.prompt, reply.output.text
    if request.presentation == "reply" and text and not (reply.output.reasoning or reply.output.has_hidden_reasoning):
        return False
    opening = normalize_letters(prompt.text)[:_ECHO_LETTERS]
    has_echo = request.presentation == "instruction" and opening in normalize_letters(text)
    return len(split_words(text)) <= prompt.max_words + has_echo * len(split_words(prompt.text))
