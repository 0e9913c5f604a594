"""What each kind of model server is sent, and how its answers and errors are read."""
