# `docker compose -f docker/compose.yaml up`, then open http://127.0.0.1:7531.
# For GPUs, use Dockerfile.cuda and give both services `gpus: all`.
name: tierd

x-image: &image
  build:
    context: ..
    dockerfile: docker/Dockerfile.cpu

services:
  daemon:
    <<: *image
    restart: unless-stopped
    ports:
      - 127.0.0.1:7531:7531
    volumes:
      - socket:/run/tierd
      - drive:/drive  # Or a folder on an NVMe drive, which user 1000 can write to.
      - state:/state

  # It gets its files on the drive over the socket, so it mounts only that.
  job:
    <<: *image
    command: ["tierd", "demo"]
    depends_on:
      daemon:
        condition: service_healthy
    healthcheck:
      disable: true
    ulimits:
      memlock: -1
    volumes:
      - socket:/run/tierd

volumes:
  socket:
  drive:
  state:
