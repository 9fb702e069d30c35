"""Cosmos session tokens, which make a query wait for a replica that has our earlier writes."""

import re
import threading
from collections import defaultdict

_RANGE_TOKEN = re.compile(r"(\d+):(?:(-?\d{1,20})#)?(\d{1,20})(?:#\d+=-?\d+)*")
"""RANGE:VERSION#GLOBAL_LSN, then each region's LSN. An older account omits the version."""


class SessionTokens:
    """The highest token per container and partition key range.

    The SDK tracks tokens too, but does not record those of a transactional batch.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tokens: defaultdict[str, dict[str, tuple[int, int, str]]] = defaultdict(dict)

    def merge_header(self, container: str, header: str) -> None:
        with self._lock:
            tokens = self._tokens[container]
            for match in filter(None, map(_RANGE_TOKEN.fullmatch, header.split(","))):
                token = (int(match[2] or -1), int(match[3]), match[0])
                tokens[match[1]] = max(token, tokens.get(match[1], token))

    def build_header(self, container: str) -> str | None:
        with self._lock:
            return ",".join(text for _, _, text in self._tokens[container].values()) or None
