"""One HTTP call to a model's server."""
