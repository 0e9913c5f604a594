"""Calls to NATS and JetStream. No other package uses nats-py's private attributes."""
