"""`turnstream doctor`: the command, and its checks of the server and of the services."""
