"""What a model is sent: the request, its size, and the part of it that a summary replaces."""
