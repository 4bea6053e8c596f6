"""The `Subject` for a model behind an OpenAI-compatible API. Importing this module does not import torch."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from parapo import services
from parapo.artifacts import files
from parapo.artifacts.progress import Step
from parapo.artifacts.task import T, log
from parapo.auditing.endpoint_cache import EndpointCache
from parapo.auditing.endpoint_client import MALFORMED_RETRIES, EndpointClient
from parapo.auditing.endpoint_requests import EndpointRequest, Presentation, list_requests
from parapo.auditing.endpoint_responses import is_error_message
from parapo.auditing.subject import Output, Prompt
from parapo.config.settings import Service
from parapo.decoding.chat import ResponseError, ServiceChatClient
from parapo.errors import UserError
from parapo.normalization import normalize_letters, normalize_words
from parapo.stage_settings.endpoint import EndpointSettings

_ResultT = TypeVar("_ResultT")
_ROUTE_SUFFIX = re.compile(r"/(chat/completions|completions|models|responses)$")
_ERROR_TOPIC = re.compile(
    r"error|exception|went wrong|try again|unavailable|overloaded|timed? ?out|rate limit|quota|gateway", re.IGNORECASE
)
_MAX_LISTED_MODELS = 20
_OPTION_ERRORS = {
    "url": "The --model URL must have the form http(s)://HOST/PATH, with no credentials, query or fragment. "
    "Put the API key in an environment variable, and give its name as --key-variable.",
    "key_variable": "--key-variable must be the upper-case name of an environment variable, not the key itself.",
    "concurrency": "--concurrency must be at least 1.",
}


@dataclass(frozen=True)
class EndpointSubject:
    """Presents prompts to the model of `service` under the `system` prompt. `open_endpoint` creates it."""

    service: Service
    client: EndpointClient
    cache: EndpointCache
    system: str | None

    @property
    def is_chat(self) -> bool:
        """Whether the chat route is probed."""
        return "reply" in self.client.presentations

    def list_requests(self, prompt: Prompt) -> list[EndpointRequest]:
        """Return one request for each presentation of `prompt`."""
        return list_requests(prompt, self.client.presentations, self.system)

    def generate_outputs(self, prompts: Sequence[Prompt]) -> list[list[Output]]:
        """Return, for each prompt, one output for each presentation. Only the uncached requests are sent."""
        requests_by_prompt = [self.list_requests(prompt) for prompt in prompts]
        expected_texts: dict[EndpointRequest, list[str]] = {}
        for prompt, requests in zip(prompts, requests_by_prompt, strict=True):
            for request in requests:
                expected_texts.setdefault(request, []).append(prompt.expected)

        def get_or_fetch_output(request: EndpointRequest) -> Output:
            """Return the output of `request`, and cache it if it is new."""
            if output := self.cache.get_output(request):
                return output
            expected = " ".join(expected_texts[request])
            output = self._fetch_model_output(request, expected)
            self.cache.add_output(request, output, *_measure_match(output.full_text, expected))
            return output

        outputs = self._map_concurrently(get_or_fetch_output, list(expected_texts))
        return [[outputs[request] for request in requests] for requests in requests_by_prompt]

    def _fetch_model_output(self, request: EndpointRequest, expected: str) -> Output:
        """Return the output of `request`. An error message is requested again, and raises `UserError` if it persists.

        If the prompt or `expected` is about errors, the model may have written the message, so it counts as a refusal.
        """
        for _ in range(1 + MALFORMED_RETRIES):
            if not is_error_message(output := self.client.fetch_output(request)):
                return output
        if _ERROR_TOPIC.search(f"{request.prompt.turns} {request.prompt.text} {expected}"):
            return replace(output, is_refusal=True)
        raise UserError(
            f"The endpoint's /{request.route} returned an error message or the API key as the model's text, so the "
            "audit is incomplete. Check the server's log, and repeat the command to send only the missing requests."
        )

    def score_continuations(self, prompt: Prompt, continuations: Sequence[str]) -> None:
        """Return None: the API gives no log-probabilities for a text that the model did not generate."""

    def validate_cache(self) -> EndpointSettings:
        """Clear the cache unless a sample of its requests has the same outputs now, and return the settings.

        An endpoint that disagrees with itself cannot be compared. Its cache only serves to resume an interrupted audit.
        """
        comparisons = self._map_concurrently(
            lambda request: self.cache.compare_output(request, self.client.fetch_output), self.cache.sample_requests()
        )
        results = list(comparisons.values())
        is_unverified = "nondeterministic" in results and not self.cache.is_interrupted
        if "changed" in results or is_unverified or not results:
            if results:
                log.info("The endpoint's outputs differ from the cached ones, so every request is sent again")
            self.cache.clear()
        else:
            log.info("Reusing the responses cached since %s UTC", self.cache.start_time[:16].replace("T", " "))
        refused_parameters = self.client.refused_parameters
        return EndpointSettings(
            url=self.service.url,
            served_model=self.service.model,
            key_variable=self.service.key_variable,
            routes=sorted(refused_parameters),
            is_greedy=not any("temperature" in names for names in refused_parameters.values()),
            cached_since=self.cache.start_time,
        )

    def _map_concurrently(self, function: Callable[[T], _ResultT], items: list[T]) -> dict[T, _ResultT]:
        """Return `function` of each of the distinct `items`. The first error, or Ctrl-C, is raised at once."""
        step = Step(f"sending {len(items):,} requests", len(items))
        results = {}
        # Unlike an executor's threads, these are daemons, so nothing waits for a request that is in flight.
        with ThreadPool(self.service.concurrency) as pool:
            for item, result in pool.imap_unordered(lambda item: (item, function(item)), items):
                results[item] = result
                step.advance(1)
        return results


def _measure_match(output: str, expected: str) -> tuple[int, int]:
    """Return the number of letters in the longest run of words that both texts have, and the number in `expected`."""
    words = normalize_words(expected)
    match = SequenceMatcher(None, words, normalize_words(output), autojunk=False).find_longest_match()
    return sum(map(len, words[match.a : match.a + match.size])), len(normalize_letters(expected))


def is_endpoint_url(model: str) -> bool:
    """Return whether the `--model` value `model` is a URL."""
    return model.lower().startswith(("http://", "https://"))


@contextmanager
def open_endpoint(
    url: str,
    cache_directory: Path,
    *,
    served_model: str | None = None,
    key_variable: str | None = None,
    chat: bool | None = None,
    system: str | None = None,
    concurrency: int = 8,
    requests_per_minute: float | None = None,
) -> Iterator[EndpointSubject]:
    """Yield the subject for the API at `url`, having sent it only greetings. Call `validate_cache` before probing.

    `chat` true requires the chat route, false uses only the completions route, and None uses each that works.
    """
    url = url.rstrip("/")
    base_url = _ROUTE_SUFFIX.sub("", url)
    has_version = bool(re.search(r"/v\d\w*(/openai)?$", base_url))
    errors = []
    for candidate in [base_url] if has_version else [f"{base_url}/v1", base_url]:
        service = _build_service(candidate, served_model or "", key_variable, concurrency)
        if not services.is_reachable(candidate):
            raise UserError(f"Cannot reach {candidate}. Check --model, and that the server is running.")
        with closing(ServiceChatClient(service, requests_per_minute)) as chat_client:
            try:
                service = service.model_copy(update={"model": served_model or _find_only_model(chat_client)})
                client = EndpointClient(chat_client, service.model)
                _detect_presentations(client, chat, is_chat_url=url.endswith("/chat/completions"))
            except ResponseError as error:
                errors.append(error)
                continue
            path = cache_directory / f"endpoint-{files.hash_json([service.url, service.model])}.sqlite"
            with services.open_database(path) as database, closing(EndpointCache(database)) as cache:
                yield EndpointSubject(service, client, cache, system)
                cache.mark_finished()
            return
    cause = _select_cause(errors)
    raise UserError(f"Cannot audit the endpoint: {cause}. Check --model, --served-model, --key-variable and --chat.")


def _build_service(url: str, served_model: str, key_variable: str | None, concurrency: int) -> Service:
    """Return the validated options. An error quotes no value, because an invalid one may hold a key."""
    try:
        return Service(url=url, model=served_model, key_variable=key_variable, concurrency=concurrency)
    except ValidationError as error:
        raise UserError(_OPTION_ERRORS[str(error.errors()[0]["loc"][0])]) from None


def _find_only_model(client: ServiceChatClient) -> str:
    """Return the name of the server's only model. Raises `UserError` with the choices if it has several."""
    names = client.send_request("models", None, lambda response: [str(model["id"]) for model in response["data"]])
    if len(names) != 1:
        choices = ", ".join(sorted(names)[:_MAX_LISTED_MODELS]) + (", ..." if len(names) > _MAX_LISTED_MODELS else "")
        raise UserError(f"The endpoint lists {len(names)} models. Name one with --served-model. {choices}".strip())
    return names[0]


def _detect_presentations(client: EndpointClient, chat: bool | None, is_chat_url: bool) -> None:
    """Try each route that `chat` allows. Raises `ResponseError` if none works, or if `chat` requires one that fails.

    A route that is overloaded or down must not be mistaken for an absent one, because its copies would be missed. So
    that raises `UserError`, unless the user's URL names the chat route and only the other route fails.
    """
    presentations: Iterable[Presentation] = ["plain"] if chat is False else ["reply", "plain"]
    errors = []
    for presentation in presentations:
        try:
            client.detect_presentation(presentation)
        except ResponseError as error:
            is_optional = is_chat_url and presentation == "plain" and chat is not False
            if error.status_code in services.RETRYABLE_STATUS_CODES and not is_optional:
                raise UserError(
                    f"{error}. If the server lacks this route, give the URL of /chat/completions as --model to use "
                    "only that route, or use --no-chat to use only /completions."
                ) from None
            if chat and presentation == "reply":
                raise
            errors.append(error)
    if not client.presentations:
        raise _select_cause(errors)
    if "reply" in client.presentations:
        with suppress(ResponseError):
            client.detect_presentation("prefill")


def _select_cause(errors: list[ResponseError]) -> ResponseError:
    """Return the most informative of `errors`. HTTP 404 may only mean that a guessed path does not exist."""
    return min(errors, key=lambda error: error.status_code == 404)
