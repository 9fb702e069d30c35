"""An Entra credential that contacts no server."""

import time

from azure.core.credentials import AccessToken
from azure.core.exceptions import ClientAuthenticationError


class FakeCredential:
    def __init__(self, token="fake-token"):
        self.token = token
        self.scopes = []

    def get_token(self, *scopes, **options):
        self.scopes += scopes
        if not self.token:
            raise ClientAuthenticationError("no identity here")
        return AccessToken(self.token, int(time.time()) + 3600)
