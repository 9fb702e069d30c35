"""Reads Update images from eagle-api, which serves them only by id."""

from collections.abc import Collection, Container, Iterator

from more_itertools import chunked

from opslib.common.concurrency import map_ordered
from opslib.eagle.api.client import MAX_IN_FLIGHT, ApiClient
from opslib.eagle.api.pages import fetch_item, parse_documents
from opslib.eagle.source import RecordBatch, is_update_image
from opslib.model.kinds import DOCUMENTS

MAX_IDS_PER_REQUEST = 200
"""About 5.5 KB of URL. eagle-api accepts 16 KB, and a proxy commonly 8 KB."""


def fetch_update_images(
    client: ApiClient, document_ids: Collection[str], parent_ids: Container[str] | None = None
) -> Iterator[RecordBatch]:
    """Yield the public Update images among `document_ids`, or those under `parent_ids`.

    The document route takes many ids, but omits fields that a row stores, and `isDeleted`. So it
    only selects the images, and each of those costs one more request.
    """
    for group in chunked(sorted(document_ids), MAX_IDS_PER_REQUEST):
        query = [("docIds", "|".join(group)), ("fields", "documentSource|project")]
        image_ids = [
            document["_id"]
            for document in parse_documents(client.get_json("document", query)[0], group)
            if is_update_image(document)
            and (parent_ids is None or DOCUMENTS.get_parent_key(document) in parent_ids)
        ]
        images = map_ordered(
            lambda key: fetch_item(client, "Document", key), image_ids, workers=MAX_IN_FLIGHT
        )
        yield RecordBatch([image for image in images if image])
