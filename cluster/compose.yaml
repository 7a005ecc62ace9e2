# A scheduler and two workers with mutual TLS. No port is published. In this folder:
#
#   ./tls-cluster certificates
#   export PROJECT=/folder/with/pipeline/and/data OWNER=$(id -u):$(id -g)
#   docker compose up --build --detach
#   docker compose run --rm client submit pipeline.yaml --scheduler tls://scheduler:8786
#   docker compose run --rm client logs --follow pipeline.yaml
name: mtl-dask

x-node: &node
  image: mtl-dask
  pull_policy: never
  # The owner of the keys and of the project's folder.
  user: ${OWNER:?set OWNER to your uid:gid}
  init: true
  cap_drop: [ALL]

x-project: &project ${PROJECT:?set PROJECT to the folder of your pipeline}:/project

services:
  scheduler:
    <<: *node
    build: {context: .., dockerfile: cluster/Dockerfile}
    command: [tls-cluster, scheduler, 0.0.0.0]
    restart: unless-stopped
    volumes: [*project, "./certs/scheduler:/certs/scheduler:ro"]

  worker:
    <<: *node
    command: [tls-cluster, worker, "tls://scheduler:8786", --nthreads, "2"]
    restart: unless-stopped
    depends_on: [scheduler]
    deploy: {replicas: 2}
    mem_limit: 4g
    volumes: [*project, "./certs/worker:/certs/worker:ro"]

  client:
    <<: *node
    profiles: [client]
    entrypoint: [tls-cluster, client, mtl-dask]
    volumes: [*project, "./certs/client:/certs/client:ro"]
