"""The settings of an audited model that is behind an OpenAI-compatible API."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Route = Literal["completions", "chat/completions"]


class EndpointSettings(BaseModel):
    """What determines an endpoint's results. The concurrency and the rate limit do not, so they are not here."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    url: str
    """The API's base URL, to which a route is appended. It holds no credentials."""
    served_model: str
    """The model's name at `url`."""
    key_variable: str | None
    """The name of the environment variable that holds the API key."""
    routes: list[Route]
    """The routes that are probed."""
    is_greedy: bool
    """False if the server refuses `temperature`, so that every output is sampled at its default."""
    cached_since: str
    """When the response cache was started, in ISO 8601. No response is older. It changes if the cache is discarded."""
