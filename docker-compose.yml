# The service and a persistent Redis. It needs a key and a password in .env: see docs/deploy.md.
name: gazeserve

x-locked-down: &locked-down
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  ulimits:
    core: 0 # a core dump would hold frames or session ids
  logging:
    driver: local # rotates, which the default driver does not

x-server: &server
  <<: *locked-down
  init: true
  env_file:
    - k8s/base/limits.env
    - path: .env
      required: false
  environment:
    GAZESERVE_API_KEY: ${GAZESERVE_API_KEY:?put it in .env; `openssl rand -hex 32` makes one}
    GAZESERVE_REDIS_URL: redis://:${REDIS_PASSWORD:?put it in .env; `openssl rand -hex 32` makes one}@redis:6379/0
    # In .env, these two say where the port is published.
    GAZESERVE_HOST: 0.0.0.0
    GAZESERVE_PORT: 8000
  depends_on:
    redis:
      condition: service_healthy
  networks:
    default:
      aliases: [gazeserve-replicas] # Prometheus finds each running server by this name
    store:
  stop_grace_period: 5m # accepted clips finish

x-build: &build
  context: .
  dockerfile: docker/Dockerfile

services:
  gazeserve:
    <<: *server
    image: gazeserve:cpu
    pull_policy: never
    build:
      <<: *build
      target: cpu
    ports: ["${GAZESERVE_HOST:-127.0.0.1}:${GAZESERVE_PORT:-8000}:8000"]
    # Equal limits allow no swap, so frames never reach the disk.
    mem_limit: 3g
    memswap_limit: 3g

  gazeserve-gpu:
    <<: *server
    profiles: [gpu]
    image: gazeserve:cuda
    pull_policy: never
    build:
      <<: *build
      target: cuda
    ports: ["${GAZESERVE_HOST:-127.0.0.1}:${GPU_PORT:-8001}:8000"]
    mem_limit: 6g
    memswap_limit: 6g
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

  redis:
    <<: *locked-down
    image: redis:8.2
    user: "999:999"
    entrypoint: [redis-server, /etc/redis/redis.conf, --requirepass, "${REDIS_PASSWORD}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    healthcheck:
      test: [CMD, redis-cli, -e, dbsize] # PING fails while the disk is full
      interval: 5s
      start_period: 2m
    volumes:
      - redis:/data
      - ./k8s/base/redis:/etc/redis:ro
    networks: [store]
    mem_limit: 1280m

  prometheus:
    <<: *locked-down
    profiles: [monitoring]
    image: prom/prometheus:v3.13.1
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - prometheus:/prometheus
      - ./monitoring:/etc/prometheus:ro

  grafana:
    <<: *locked-down
    profiles: [monitoring]
    image: grafana/grafana:12.4.13
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]
    volumes:
      - grafana:/var/lib/grafana
      - ./monitoring/grafana:/etc/grafana:ro
    tmpfs: [/tmp]

networks:
  store:
    internal: true

volumes:
  redis:
  prometheus:
  grafana:
