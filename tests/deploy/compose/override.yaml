# What test_compose.py adds to deploy/compose.yaml. Paths are relative to deploy/.
x-nats: &nats
  ports: !override ["127.0.0.1::4222"]  # Any free port, since a real deployment may have the usual ones.

x-service: &service
  volumes:
    - ../tests/deploy/compose/turnstream.toml:/etc/turnstream/turnstream.toml:ro
    - ../tests/deploy/compose/till.py:/etc/turnstream/till.py:ro

# Only api builds the image, since a builder that is not BuildKit would do so four times over.
x-with-that-image: &with-that-image
  <<: *service
  image: ${COMPOSE_PROJECT_NAME}-api
  pull_policy: never
  build: !reset null

services:
  nats-1: *nats
  nats-2: *nats
  nats-3: *nats
  api: *service
  turns: *with-that-image
  compaction: *with-that-image
  fanout: *with-that-image
