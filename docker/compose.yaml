# A scheduler, workers and a job on one machine. SLIDES and NORMALIZED are absolute paths of folders that exist:
#
#   export SLIDES=$PWD/slides NORMALIZED=$PWD/normalized RUN_AS=$(id -u):$(id -g)
#   docker compose -f docker/compose.yaml build
#   docker compose -f docker/compose.yaml run --rm job
#   docker compose -f docker/compose.yaml down
name: wsinorm

x-common: &common
  image: wsinorm:0.3.0
  pull_policy: never
  user: ${RUN_AS:-1000:1000}
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-volumes: &volumes
  - ${SLIDES:?set it to the folder of slides}:/slides:ro
  - ${NORMALIZED:?set it to the output folder}:/normalized

services:
  scheduler:
    <<: *common
    build:
      context: ..
      dockerfile: docker/Dockerfile
    entrypoint: [dask, scheduler]
    command: [--host, 0.0.0.0, --port, "8786", --dashboard-address, "0.0.0.0:8787"]
    # Only the dashboard is published: whoever reaches port 8786 can run code on the workers.
    ports: ["127.0.0.1:8787:8787"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8787/health')"]
      interval: 5s
      retries: 12

  worker:
    <<: *common
    entrypoint: [dask, worker]
    command: ["tcp://scheduler:8786", --nthreads, "${THREADS:-4}", --no-dashboard, --dashboard-address, "127.0.0.1:0"]
    volumes: *volumes
    deploy:
      replicas: ${WORKERS:-2}
    depends_on:
      scheduler: {condition: service_healthy}

  job:
    <<: *common
    profiles: [job]
    command: [normalize, /slides, -o, /normalized, --scheduler, "tcp://scheduler:8786", --wait, "120"]
    volumes: *volumes
    depends_on: [worker]
