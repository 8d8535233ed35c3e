"""Asks a language model one question, through an OpenAI-compatible endpoint."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, TypeVar

import httpx2
import openai

from fedprompt.common.errors import InputError, RunError, first_line
from fedprompt.common.observer import Observer

_Answer = TypeVar("_Answer")

_MOST_BYTES = 4 * 2**20
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0
_WORTH_RETRYING = (408, 409, 425, 429)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class BadReplyError(Exception):
    """Asking again may help, after `pause` seconds if the server has named a time."""

    def __init__(self, reason: str, pause: float = 0) -> None:
        super().__init__(reason)
        self.pause = pause


class CutOffError(RunError):
    """The reply reached the model's length limit. Only asking for less can help."""


class Chat:
    def __init__(
        self, endpoint: str, model: str, seconds: float, retries: int, api_key: str | None
    ) -> None:
        if not model.strip():
            raise InputError("--model needs the name of a language model.")
        if not 0 < seconds <= 86400 or retries < 0:
            raise InputError(
                "--timeout takes seconds from above 0 to a day, and --retries 0 or more."
            )
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise InputError("The API key holds a character that no key has.")
        self.model, self._seconds, self._retries, self._key = model, seconds, retries, api_key
        self._url = _base_url(endpoint)
        self._host = self._url.netloc.decode()  # Without any password or key in the address.

    def ask(
        self, question: str, read: Callable[[str], _Answer], observer: Observer
    ) -> tuple[_Answer, str]:
        """What `read` makes of the reply, and the model's name as the endpoint gives it.

        It retries here and not in `openai`, since a reply that `read` rejects counts as a try too.
        """
        pause = _FIRST_PAUSE_SECONDS
        for retries_left in range(self._retries, -1, -1):
            try:
                text, model = self._complete(question)
                return read(text), model
            except BadReplyError as error:
                problem = error
            if retries_left:
                observer.note(f"Asking again: {problem}.")
                time.sleep(min(max(pause, problem.pause), _LONGEST_PAUSE_SECONDS))
                pause *= 2
        tries = f" in {1 + self._retries} tries" if self._retries else ""
        raise RunError(f"No usable reply from {self._host}{tries}: {problem}.") from problem

    def _complete(self, question: str) -> tuple[str, str]:
        client = openai.OpenAI(
            base_url=self._url.copy_with(query=None),
            default_query=dict(self._url.params),
            api_key="unused",
            max_retries=0,
            http_client=_BoundedClient(self._seconds, self._url.host not in _LOOPBACK),
        )
        # `openai` takes headers from OPENAI_* variables, which were not meant for this endpoint.
        headers: dict[str, Any] = dict.fromkeys(client.default_headers, openai.omit)
        headers["Content-Type"] = "application/json"
        headers["Authorization"] = f"Bearer {self._key}" if self._key else openai.omit
        try:
            with client:
                reply: Any = client.chat.completions.create(
                    model=self.model,
                    messages=[{"role": "user", "content": question}],
                    extra_headers=headers,
                    timeout=self._seconds,
                )
            if reply.choices[0].finish_reason == "length":
                raise CutOffError(f"{self._host} cut off its reply at the length limit.")
            text, model = reply.choices[0].message.content, reply.model
            if isinstance(text, list):
                text = "".join(chunk["text"] for chunk in text if chunk["type"] == "text")
        except openai.APIStatusError as error:
            raise self._explain_status(error) from error
        except openai.APITimeoutError as error:
            raise BadReplyError(f"no answer within {self._seconds:g} seconds") from error
        except openai.APIConnectionError as error:
            cause = first_line(error.__cause__ or error)
            raise BadReplyError(f"the connection failed ({cause})") from error
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise BadReplyError("the reply is no chat completion") from error
        if not isinstance(text, str):
            raise BadReplyError("the reply has no text")
        return text, model if isinstance(model, str) and model.strip() else self.model

    def _explain_status(self, error: openai.APIStatusError) -> Exception:
        message = error.body.get("message") if isinstance(error.body, dict) else error.body
        said = str(message or "").replace(self._key, "...") if self._key else str(message or "")
        problem = f"HTTP {error.status_code}" + (f" ({said[:200]})" if said else "")
        if "insufficient_quota" in (error.code, error.type):
            return RunError(
                f"{self._host} answered with {problem}. The API key's quota is used up: "
                "add credit, or use another key or --endpoint."
            )
        if error.status_code >= 500 or error.status_code in _WORTH_RETRYING:
            wait = error.response.headers.get("retry-after", "")
            return BadReplyError(problem, float(wait) if wait.isdecimal() else 0)
        advice = "the API key" if error.status_code in (401, 403) else "--endpoint and --model"
        return InputError(f"{self._host} answered with {problem}. Check {advice}.")


class _BoundedClient(httpx2.Client):
    """Ends a reply that is too large or that trickles. `openai` limits only each wait."""

    def __init__(self, seconds: float, use_proxy: bool) -> None:
        super().__init__(trust_env=use_proxy, follow_redirects=False)
        self._deadline = time.monotonic() + seconds

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        content, options["stream"] = bytearray(), True
        with closing(super().send(request, **options)) as response:
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > _MOST_BYTES:
                    raise BadReplyError(f"the reply is over {_MOST_BYTES >> 20} MB")
                if time.monotonic() > self._deadline:
                    raise httpx2.ReadTimeout("")
        kept = {"retry-after": response.headers.get("retry-after", "")}
        return httpx2.Response(
            response.status_code, headers=kept, content=bytes(content), request=request
        )


def _base_url(endpoint: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL, ValueError):
        url = httpx2.URL(endpoint.strip())
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            path = url.path.rstrip("/").removesuffix("/chat/completions")
            return url.copy_with(path=path or "/v1")
    raise InputError("--endpoint takes an address such as http://localhost:11434/v1.")
