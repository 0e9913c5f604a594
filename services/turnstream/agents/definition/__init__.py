"""What users write: agents, their hooks, and the configuration that holds them."""
