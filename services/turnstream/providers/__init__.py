"""Model calls: one file per dialect, and what they share."""

from turnstream.providers.chain.links import Providers
from turnstream.providers.custom import AnyModel, ProviderModel, as_model
from turnstream.providers.draft import Draft
from turnstream.providers.errors import ModelError
from turnstream.providers.http.calls import HttpProvider
from turnstream.providers.models import VENDOR_KEY_VARIABLES, Model, Price, PriceTier
from turnstream.providers.names import is_named_model, named_model
from turnstream.providers.provider import LocalModel, Provider
from turnstream.providers.request import ModelRequest

__all__ = [
    "VENDOR_KEY_VARIABLES",
    "AnyModel",
    "Draft",
    "HttpProvider",
    "LocalModel",
    "Model",
    "ModelError",
    "ModelRequest",
    "Price",
    "PriceTier",
    "Provider",
    "ProviderModel",
    "Providers",
    "as_model",
    "is_named_model",
    "named_model",
]
