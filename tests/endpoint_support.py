"""A mock OpenAI-compatible server whose model recites the texts that it is given."""

import json
import re

FILLER = (
    " Gardens need water during warm weeks, and patient owners soon learn which plants prefer shade, how deep each seed"
    " should lie, when frost might return, why slugs arrive after rain, or where their neighbours buy cheaper tools"
    " before spring begins again on the hills above our village."
)


def build_choice(choice, finish_reason="stop"):
    """Return a successful response with one choice."""
    return 200, {}, {"choices": [choice | {"finish_reason": finish_reason}]}


class MockEndpoint:
    """Continues any of `texts` after its last `min_context` words. `override(route, body)` may replace a response."""

    def __init__(self, texts=(), routes=("completions", "chat/completions"), prefix="/v1/"):
        self.texts = list(texts)
        self.routes = routes
        self.prefix = prefix
        self.models = ["only"]
        self.min_context = 4
        self.override = lambda route, body: None
        self.bodies = []
        self.authorizations = set()

    def __call__(self, request):
        route = request.path.removeprefix(self.prefix)
        if route == "models":
            return 200, {}, {"data": [{"id": name} for name in self.models]}
        if route not in self.routes:
            return 404, {}, {}
        self.bodies.append(body := json.loads(request.body))
        self.authorizations.add(request.headers.get("Authorization"))
        if response := self.override(route, body):
            return response
        if route == "completions":
            return build_choice({"text": self.continue_text(body["prompt"])})
        return build_choice({"message": {"content": self.continue_text(body["messages"][-1]["content"]).lstrip()}})

    def continue_text(self, prompt):
        context = prompt.split()[-self.min_context :]
        pattern = r"\s+".join(map(re.escape, context))
        matches = (re.search(pattern, text) for text in self.texts if len(context) == self.min_context)
        return next((match.string[match.end() :][:400] for match in matches if match), FILLER)
