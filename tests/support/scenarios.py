"""Mirror states that the tests of several jobs start from."""

from tests.support.environment import PUBLIC


def select_period(environment):
    """Return a period that is under a project and has comments, and the ids of those comments."""
    project_ids = {record["_id"] for record in environment.list_published("Project")}
    return next(
        (period, comment_ids)
        for period in environment.list_published("CommentPeriod")
        if period["project"] in project_ids
        and (comment_ids := list_comment_ids(environment, period["_id"]))
    )


def select_largest_period(environment):
    """Return the id of the period of `SMALL` that has 88 comments, and the ids of those."""
    period_id = environment.list_published("CommentPeriod")[0]["_id"]
    comment_ids = list_comment_ids(environment, period_id)
    assert len(comment_ids) == 88
    return period_id, comment_ids


def list_comment_ids(environment, period_id):
    return sorted(r["_id"] for r in environment.list_published("Comment", period=period_id))


def add_owned_copy(environment, container, row_id, *, owner="engage", **fields):
    """Add a public row that `owner` owns, with the values of row `row_id` and then `fields`."""
    row = environment.get_row(container, row_id)
    row |= {"sourceSystem": owner, "read": PUBLIC, "isPublished": True}
    own_acl = {"sources": {owner: {"read": PUBLIC}}} if "sources" in row else {"ownRead": PUBLIC}
    environment.add_row(container, row | own_acl | fields)


def set_pushed_acl(environment, container, row_id, acl):
    """Store `acl` as a push would: in the row, and in its copy of Eagle's record."""
    record = environment.get_row(container, row_id)["sources"]["eagle"] | {"read": acl}
    environment.edit_row(container, row_id, read=acl, sources={"eagle": record})


def get_leak_ids(run):
    return set(run.findings.loc[run.findings["is_leak"], "id"])
