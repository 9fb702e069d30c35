"""The mirror in Azure Cosmos DB."""

from opslib.demi.cosmos.store import CosmosStore

__all__ = ["CosmosStore"]
