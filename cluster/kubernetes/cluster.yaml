# A standing cluster for the Dask Kubernetes operator, with mutual TLS and no dashboard.
# Push the image of ../Dockerfile, put its name here and in cronjob.yaml, and then:
#
#   ../tls-cluster certificates
#   for role in scheduler worker client; do
#     kubectl create secret generic mtl-dask-$role --from-file=certs/$role
#   done
#   kubectl create secret generic mtl-dask-storage --from-env-file=storage.env   # AWS_... lines
#   kubectl apply -f cluster.yaml
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: mtl-dask
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: scheduler
          image: registry.example.com/mtl-dask:0.3.0
          # The operator calls port 8787 before it removes workers. That port serves no page.
          args: [tls-cluster, scheduler, 0.0.0.0, --dashboard-address, ":8787"]
          envFrom:
            - secretRef: {name: mtl-dask-storage}
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            tcpSocket: {port: http-dashboard}
          # A submitted run is driven from this container, and solves its model here.
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          volumeMounts:
            - {name: certs, mountPath: /certs/scheduler, readOnly: true}
      volumes:
        - name: certs
          secret: {secretName: mtl-dask-scheduler}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: mtl-dask
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
  worker:
    replicas: 4
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: worker
          image: registry.example.com/mtl-dask:0.3.0
          args:
            [tls-cluster, worker, "tls://mtl-dask-scheduler:8786", --name, $(DASK_WORKER_NAME), --nthreads, "4"]
          envFrom:
            - secretRef: {name: mtl-dask-storage}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {memory: 8Gi}
          volumeMounts:
            - {name: certs, mountPath: /certs/worker, readOnly: true}
      volumes:
        - name: certs
          secret: {secretName: mtl-dask-worker}
