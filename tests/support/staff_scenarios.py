"""Helpers for the tests of a mirror in which staff have written."""

from uuid import UUID

from opslib.model.kinds import DOCUMENTS
from opslib.sandbox.seed import build_chunk_rows
from tests.support import staff_writes
from tests.support.environment import PRIVATE

EAGLE_PUBLIC = ["public", "staff", "sysadmin"]
IMAGE_ID = "65ab0000cd00000000000001"
UPDATE_ID, COMMENT_ID = str(UUID(int=1)), str(UUID(int=2))


def list_public_ids(environment, container, **fields):
    rows = environment.list_rows(container, **fields)
    return {row["id"] for row in rows if "public" in row["read"]}


def add_chunks(environment, document_id):
    environment.edit_row("documents", document_id, contentExtracted=True)
    for chunk in build_chunk_rows(DOCUMENTS, environment.get_row("documents", document_id), 2):
        environment.add_row("chunks", chunk)


def publish_image(environment):
    """Upload a private image to Eagle, and let staff publish an Update in DEMI that shows it."""
    document = environment.get_document()
    environment.eagle.put_record(document | {"_id": IMAGE_ID, "documentSource": "UPDATE"})
    environment.push_record(IMAGE_ID, seconds_ago=600, read=PRIVATE)
    staff_writes.create_update(
        environment.demi,
        UPDATE_ID,
        projectId=document["project"],
        headline="Site visit",
        status="published",
        featuredImage={"document": IMAGE_ID, "alt": "The site"},
    )
    environment.edit_row("updates", UPDATE_ID, publishDate="2026-03-01T10:00:00.000Z")
    assert environment.get_row("documents", IMAGE_ID)["isPublished"]


def add_comment_41(environment):
    """Let staff add comment 41 to a period whose count in Eagle is 40. Return the period's id."""
    period_id = environment.list_published("CommentPeriod")[-1]["_id"]
    environment.push_record(period_id, seconds_ago=600, commentIdCount=40)
    assert staff_writes.create_comment(environment.demi, COMMENT_ID, period_id) == 41
    return period_id
