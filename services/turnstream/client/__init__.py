"""The Python client. It speaks to the services over NATS, and needs only `protocol`."""
