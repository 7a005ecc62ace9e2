# A pipeline whose workers are SLURM jobs, as many as the work needs. On a login node:
#
#   pip install dask-jobqueue
#   mtl-dask submit slurm.yaml      # drives the run from this node, and survives a logout
#
# The data, the workdir and the Python environment must be on a file system that the nodes share.
# Each run makes its own certificates, and no dashboard is served.
name: demand
data: {source: "drops/*.parquet", task: store, target: units, time: day}
workdir: work

cluster:
  type: dask_jobqueue.SLURMCluster
  options:
    queue: normal
    cores: 8
    processes: 1
    memory: 32GB
    walltime: "02:00:00"
    # The workers read their key from here. Only you can read it, and it goes when the run ends.
    shared_temp_directory: "~"
    # Each worker hands over its results and leaves before SLURM would end it.
    worker_extra_args: [--lifetime, 110m, --lifetime-stagger, 5m]
  adapt: {minimum: 1, maximum: 16}
