"""Model calls: one file per dialect, and what they share."""

from turnstream.providers.calls import Providers
from turnstream.providers.draft import Draft
from turnstream.providers.errors import ModelError
from turnstream.providers.models import VENDOR_KEY_VARIABLES, LocalModel, Model
from turnstream.providers.names import is_named_model, named_model
from turnstream.providers.request import ModelRequest

__all__ = [
    "VENDOR_KEY_VARIABLES",
    "Draft",
    "LocalModel",
    "Model",
    "ModelError",
    "ModelRequest",
    "Providers",
    "is_named_model",
    "named_model",
]
