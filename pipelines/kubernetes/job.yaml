# Normalize one cohort with the Dask operator, which starts a cluster and deletes it when the job ends.
# Set the image (built from docker/Dockerfile) and both volume claims. The output claim must be ReadWriteMany.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: wsinorm
spec:
  job:
    spec:
      # A failed slide gives exit status 1, which a restart would only repeat.
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: &security_context
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
      volumes: &volumes
        - name: slides
          persistentVolumeClaim: {claimName: slides, readOnly: true}
        - name: normalized
          persistentVolumeClaim: {claimName: normalized}
      containers:
        - name: job
          image: &image wsinorm:0.3.0
          # This pod may start before the scheduler's. The operator sets DASK_SCHEDULER_ADDRESS.
          command:
            - sh
            - -ec
            - |
              python -c "import distributed; distributed.Client(timeout=900).close()"
              exec wsinorm normalize /slides -o /normalized --scheduler "$DASK_SCHEDULER_ADDRESS" --wait 900
          volumeMounts: &mounts
            - {name: slides, mountPath: /slides, readOnly: true}
            - {name: normalized, mountPath: /normalized}
          resources:
            requests: {cpu: "1", memory: 2Gi}
  cluster:
    spec:
      worker:
        replicas: 4
        spec:
          automountServiceAccountToken: false
          securityContext: *security_context
          volumes: *volumes
          containers:
            - name: worker
              image: *image
              command: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "4", --no-dashboard,
                        --dashboard-address, "127.0.0.1:0"]
              volumeMounts: *mounts
              resources:
                requests: {cpu: "4", memory: 8Gi}
                limits: {memory: 8Gi}
      scheduler:
        spec:
          automountServiceAccountToken: false
          securityContext: *security_context
          containers:
            - name: scheduler
              image: *image
              command: [dask, scheduler, --host, 0.0.0.0, --port, "8786", --dashboard-address, "0.0.0.0:8787"]
              ports:
                - {name: tcp-comm, containerPort: 8786, protocol: TCP}
                - {name: http-dashboard, containerPort: 8787, protocol: TCP}
              readinessProbe:
                httpGet: {port: http-dashboard, path: /health}
              resources:
                requests: {cpu: "1", memory: 2Gi}
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: wsinorm
            dask.org/component: scheduler
          ports:
            - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
            - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
---
# Any client of the scheduler can run code on the workers, so allow only this job's pods and the operator.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: wsinorm
spec:
  podSelector:
    matchLabels:
      dask.org/cluster-name: wsinorm
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              dask.org/cluster-name: wsinorm
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: dask-operator
