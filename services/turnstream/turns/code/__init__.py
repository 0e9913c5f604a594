"""`run_code`: the durable tool that runs a model's Python in a sandbox. Only an agent with `code` imports this."""
