"""Real servers for the tests and the benchmark. A server that cannot be installed is an error."""

SETTINGS = ("EAGLE_", "COSMOS_", "DEMI_", "MONGODB_", "OPSLIB_", "AZURE_", "SEED_FETCH_")


def is_setting(name):
    """Whether an environment variable could select a server other than these."""
    return name.upper().startswith(SETTINGS) and not name.startswith("OPSLIB_TEST_")
