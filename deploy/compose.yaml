# Three NATS servers, and each service by itself. The secrets come from .env: see docs/operations.md.
name: turnstream

x-nats-environment: &nats-environment
  NATS_SERVICE_PASSWORD: '"${SERVICE_PASSWORD:?set it in .env}"'
  NATS_CLIENT_PASSWORD: '"${CLIENT_PASSWORD:?set it in .env}"'
  NATS_AUDITOR_PASSWORD: '"${AUDITOR_PASSWORD:?set it in .env}"'
  NATS_ROUTE_PASSWORD: '"${ROUTE_PASSWORD:?set it in .env}"'
  NATS_ROUTES: >-
    ["nats://route:${ROUTE_PASSWORD}@nats-1:6222",
    "nats://route:${ROUTE_PASSWORD}@nats-2:6222",
    "nats://route:${ROUTE_PASSWORD}@nats-3:6222"]

x-nats: &nats
  image: nats:2.15.1-alpine
  command: [nats-server, --config, /etc/nats/cluster.conf]
  restart: unless-stopped
  ulimits: {nofile: 65536}
  healthcheck:
    test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
    interval: 5s
    start_period: 2m

x-connection: &connection
  TURNSTREAM_NATS: nats://nats-1:4222,nats://nats-2:4222,nats://nats-3:4222
  TURNSTREAM_NATS_USER: service
  TURNSTREAM_NATS_PASSWORD: ${SERVICE_PASSWORD}

x-model-keys: &model-keys
  ANTHROPIC_API_KEY: "${ANTHROPIC_API_KEY:-}"
  OPENAI_API_KEY: "${OPENAI_API_KEY:-}"

x-service: &service
  build: {context: .., dockerfile: deploy/Dockerfile}
  volumes: ["./turnstream.toml:/etc/turnstream/turnstream.toml:ro"]
  depends_on:
    nats-1: {condition: service_healthy}
    nats-2: {condition: service_healthy}
    nats-3: {condition: service_healthy}
  restart: unless-stopped
  stop_grace_period: 45s  # More than workers.drain_s.
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  ulimits: {nofile: 65536}
  healthcheck:
    # One line for a shell, since podman 4.3 splits each argument of a list at its spaces.
    test: python -c "from urllib.request import urlopen; urlopen('http://127.0.0.1:8080/readyz')"
    interval: 10s
    start_period: 1m

services:
  nats-1:
    <<: *nats
    environment: {<<: *nats-environment, NATS_NAME: nats-1}
    volumes: ["./nats:/etc/nats:ro", "nats-1:/data"]
    ports: ["127.0.0.1:4222:4222"]
  nats-2:
    <<: *nats
    environment: {<<: *nats-environment, NATS_NAME: nats-2}
    volumes: ["./nats:/etc/nats:ro", "nats-2:/data"]
    ports: ["127.0.0.1:4223:4222"]
  nats-3:
    <<: *nats
    environment: {<<: *nats-environment, NATS_NAME: nats-3}
    volumes: ["./nats:/etc/nats:ro", "nats-3:/data"]
    ports: ["127.0.0.1:4224:4222"]

  api:
    <<: *service
    command: [serve, --only, api, --http, "0.0.0.0:8080"]
    environment: *connection
    scale: 2
  turns:
    <<: *service
    command: [serve, --only, turns, --http, "0.0.0.0:8080"]
    environment: {<<: [*connection, *model-keys]}
    scale: 2
  compaction:
    <<: *service
    command: [serve, --only, compaction, --http, "0.0.0.0:8080"]
    environment: {<<: [*connection, *model-keys]}
    scale: 1
  fanout:
    <<: *service
    command: [serve, --only, fanout, --http, "0.0.0.0:8080"]
    environment: {<<: *connection, TURNSTREAM_HTTP_TOKEN: "${HTTP_TOKEN:?set it in .env}"}
    ports: ["127.0.0.1::8080"]  # A free port for each replica, which `docker compose port fanout 8080` prints.
    scale: 1

volumes:
  nats-1:
  nats-2:
  nats-3:
