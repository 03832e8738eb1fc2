# MEANFLOW_API_KEY=... docker compose -f deploy/compose.yaml up --build
#
# Serves the demo model. To serve another model, export it to ../model_repository and set MODEL=/models.
# For GPUs, add -f deploy/compose.gpu.yaml.
services:
  triton:
    build: { context: .., target: cpu }
    # The replica's built-in gateway serves the health check.
    command: serve ${MODEL:-}
    environment:
      MEANFLOW_API_KEY: ${MEANFLOW_API_KEY:?choose a key}
    volumes:
      - ../model_repository:/models:ro
    shm_size: 2gb
    stop_grace_period: 70s
    restart: unless-stopped
    deploy:
      replicas: 2

  gateway:
    build: { context: .., target: cpu }
    # The service name resolves to every replica.
    command: serve --triton triton:8001
    environment:
      MEANFLOW_API_KEY: ${MEANFLOW_API_KEY:?choose a key}
    ports:
      - 127.0.0.1:8000:8000
    depends_on:
      triton: { condition: service_healthy }
    stop_grace_period: 40s
    restart: unless-stopped
