from tests.eagle.fixtures import serve_both, serve_records  # noqa: F401
