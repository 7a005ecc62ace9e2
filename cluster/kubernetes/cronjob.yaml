# Retrain every night on the cluster of cluster.yaml, never two runs at once.
# The pipeline's data and workdir must be URLs, which every pod can reach.
#
#   kubectl create configmap mtl-dask-pipeline --from-file=pipeline.yaml
#   kubectl apply -f cronjob.yaml
apiVersion: batch/v1
kind: CronJob
metadata:
  name: mtl-dask-retrain
spec:
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 21600
  jobTemplate:
    spec:
      backoffLimit: 2
      activeDeadlineSeconds: 21600
      # A model that the gate rejected would only be rejected again.
      podFailurePolicy:
        rules:
          - action: FailJob
            onExitCodes: {operator: In, values: [3]}
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext: {runAsNonRoot: true, fsGroup: 1000}
          containers:
            - name: run
              image: registry.example.com/mtl-dask:0.3.0
              # `run` and not `submit`, so that the job lasts as long as the run.
              args:
                - tls-cluster
                - client
                - mtl-dask
                - run
                - /project/pipeline.yaml
                - --scheduler=tls://mtl-dask-scheduler:8786
                - --json-logs
              envFrom:
                - secretRef: {name: mtl-dask-storage}
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {memory: 4Gi}
              volumeMounts:
                - {name: certs, mountPath: /certs/client, readOnly: true}
                - {name: pipeline, mountPath: /project, readOnly: true}
          volumes:
            - name: certs
              secret: {secretName: mtl-dask-client}
            - name: pipeline
              configMap: {name: mtl-dask-pipeline}
