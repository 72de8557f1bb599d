"""A retriever that asks a retrieval server, in the protocol of Search-R1 or of SkillRL."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import urllib3

from skillforge.episodes import UserError
from skillforge.tasks.index_cache import index_home, locked
from skillforge.tasks.questions import digest
from skillforge.tasks.search.passages import Passage

PROTOCOLS = ("search-r1", "skillrl")
RETRIES = 3
BACKOFF_SECONDS = 1.0
CONCURRENT_CALLS = 16


class Server:
    """A retrieval server. It is tried at once, so that a wrong URL or protocol shows before any long work."""

    def __init__(self, url: str, protocol: str = "search-r1", timeout: float = 60) -> None:
        if protocol not in PROTOCOLS:
            raise UserError(f"there is no protocol {protocol!r}: use {' or '.join(PROTOCOLS)}")
        parts = re.fullmatch(r"(https?://[^/@?#\s]+)(/[^?#\s]*)?", url)
        if not parts:  # the URL is not quoted, as it may hold a password
            raise UserError("write the retriever's URL as in http://localhost:8000/retrieve, without password or query")
        host, path = parts.groups()
        self.url = f"{host}/retrieve" if path in (None, "/") else url
        self.protocol = protocol
        self.pool = urllib3.PoolManager(maxsize=CONCURRENT_CALLS, timeout=timeout)
        self.retries = urllib3.Retry(0)
        self.search(["test"], 1)
        self.retries = urllib3.Retry(
            RETRIES,
            allowed_methods=["POST"],
            status_forcelist=[429, 500, 502, 503, 504],
            backoff_factor=BACKOFF_SECONDS,
            respect_retry_after_header=False,  # the wait has to stay bounded
        )

    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        if not queries:
            return []
        if self.protocol == "search-r1":
            return self._post_alone({"queries": list(queries)}, len(queries), k)

        def ask(query: str) -> list[Passage]:
            return self.post({"query": query}, 1, k)[0]

        with ThreadPoolExecutor(CONCURRENT_CALLS) as threads:  # SkillRL's server takes one query a request
            return list(threads.map(ask, queries))

    def _post_alone(self, request: dict[str, Any], count: int, k: int) -> list[list[Passage]]:
        """Search-R1's server answers each call in a thread, and its GPU index is not thread-safe: ranks take turns."""
        home = index_home("search", f"server-{digest(self.url)}")
        try:
            with locked(home):
                return self.post(request, count, k)
        except OSError as error:
            raise UserError(f"cannot keep a lock in {home.parent} ({error}): set XDG_CACHE_HOME") from None

    def post(self, request: dict[str, Any], count: int, k: int) -> list[list[Passage]]:
        body = request | {"topk": k, "return_scores": True}
        try:
            response = self.pool.request("POST", self.url, json=body, retries=self.retries, redirect=False)
            if response.status != 200:
                raise ValueError(f"HTTP status {response.status}")
            return read_results(response.data, count, k)
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            cause = getattr(error, "reason", None) or error
            remedy = f"check that it is up and speaks protocol={self.protocol}; --resume continues a run"
            raise UserError(f"the retriever at {self.url} failed ({cause}): {remedy}") from None


def read_results(reply: bytes, count: int, k: int) -> list[list[Passage]]:
    results = []
    try:
        for hits in json.loads(reply)["result"]:
            passages = []
            for hit in hits[:k]:
                document = hit["document"]
                passages.append(Passage.from_contents(document.get("id", ""), document["contents"]))
            results.append(passages)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"its reply is not a list of results: {reply[:80]!r}") from None
    if len(results) != count:  # there is no telling which query was left out
        raise ValueError(f"{len(results)} results for {count} queries")
    return results
