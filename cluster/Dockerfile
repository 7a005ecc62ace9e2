# One image for scheduler, workers and clients, so that their versions match. From the root:
#
#   docker build -f cluster/Dockerfile -t mtl-dask .
#   docker run --rm mtl-dask mtl-dask --help
FROM python:3.13-slim

COPY pyproject.toml README.md LICENSE /source/
COPY mtl_dask /source/mtl_dask
RUN pip install --no-cache-dir /source && useradd --uid 1000 --no-create-home mtl
COPY cluster/tls-cluster /usr/local/bin/

ENV HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba MTL_DASK_CERTS=/certs
USER 1000
WORKDIR /project
CMD ["mtl-dask", "--help"]
