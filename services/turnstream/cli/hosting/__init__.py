"""Running the services inside a command's own process."""
