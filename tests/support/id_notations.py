"""The ways in which a user pastes an Eagle id. No test connects to the site in these URLs."""

SITE = "https://projects.example"

PASTED_NOTATIONS = {
    "bare": lambda record_id: record_id,
    "upper case": str.upper,
    "padded": lambda record_id: f" {record_id}\t",
    "quoted": lambda record_id: f'"{record_id}"',
    "ObjectId": lambda record_id: f'ObjectId("{record_id}")',
    "URL": lambda record_id: f"{SITE}/p/{record_id}/project-details",
    "URL with a parent": lambda record_id: f"{SITE}/p/{'a' * 24}/cp/{record_id}/details",
    "URL with a filter": lambda record_id: f"{SITE}/p/{record_id}/documents;type={'b' * 24}",
}
