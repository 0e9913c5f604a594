"""Calls to NATS and JetStream. No other package of the store uses nats-py's private attributes."""
