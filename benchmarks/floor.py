"""The least that a reconcile can do: read every record and row once, with the same two clients.

`papermill` instead runs a notebook whose one cell imports pandas.
"""

import os
import sys
from pathlib import Path

lazy import nbformat
lazy import papermill
lazy from azure.cosmos import CosmosClient
lazy from pymongo import MongoClient

CONTAINERS = ("projects", "lists", "notifications", "updates", "documents", "commentPeriods")
SCHEMAS = (
    *("Project", "List", "Organization", "ProjectNotification", "RecentActivity"),
    *("Document", "CommentPeriod"),
)


def read_both_sides(*, comments):
    client = CosmosClient(
        os.environ["COSMOS_ENDPOINT"], os.environ["COSMOS_KEY"], enable_endpoint_discovery=False
    )
    database = client.get_database_client(os.environ["COSMOS_NOSQL_DATABASE"])
    row_count = sum(
        1
        for name in (*CONTAINERS, *["comments"] * comments)
        for _ in database.get_container_client(name).query_items(
            "SELECT * FROM c", enable_cross_partition_query=True, max_item_count=1000
        )
    )
    collection = MongoClient(os.environ["MONGODB_URI"]).get_default_database()["epic"]
    record_count = sum(
        1
        for name in (*SCHEMAS, *["Comment"] * comments)
        for _ in collection.find({"_schemaName": name}, collation={"locale": "en", "strength": 2})
    )
    print(f"{row_count} rows, {record_count} records")


def run_papermill():
    cell = nbformat.v4.new_code_cell("import pandas")
    notebook = nbformat.v4.new_notebook(
        cells=[cell], metadata={"language_info": {"name": "python"}}
    )
    nbformat.write(notebook, Path("bare.ipynb"))
    papermill.execute_notebook("bare.ipynb", "out.ipynb", kernel_name="python3", progress_bar=False)


if __name__ == "__main__":
    if "papermill" in sys.argv:
        run_papermill()
    else:
        read_both_sides(comments="--comments" in sys.argv)
