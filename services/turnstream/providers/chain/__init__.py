"""The links that every model call passes through on its way to a provider."""
