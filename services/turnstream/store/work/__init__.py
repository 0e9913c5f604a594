"""How work reaches a worker, and how workers keep out of each other's way."""
