# A rankwatch server, and a training job of two pods that reports to it. First:
#   kubectl create secret generic rankwatch --from-literal=token="$(openssl rand -hex 24)"
# The job waits for the secret rankwatch-report, a token that only reports: see docs/kubernetes.md.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rankwatch
spec:
  serviceName: rankwatch
  replicas: 1  # for more, set RANKWATCH_DB to PostgreSQL
  selector:
    matchLabels: {app: rankwatch}
  template:
    metadata:
      labels: {app: rankwatch}
    spec:
      securityContext: {runAsUser: 1000, runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: server
          image: registry.example/rankwatch  # Python, and `pip install .` of this project
          command: [rankwatch, serve, --host, 0.0.0.0, --db, /data/rankwatch.db]
          env:
            - name: RANKWATCH_TOKEN
              valueFrom:
                secretKeyRef: {name: rankwatch, key: token}
          ports:
            - {name: http, containerPort: 8642}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            failureThreshold: 60
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]  # a disk, since SQLite does not work over NFS
        resources:
          requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: rankwatch
spec:
  selector: {app: rankwatch}
  ports:
    - {name: http, port: 8642, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None  # gives the pods their names
  selector: {job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: train
          image: registry.example/train  # yours, with rankwatch installed
          command:
            - sh
            - -c
            - >-
              exec rankwatch run -- torchrun --nnodes 2 --nproc-per-node 8
              --node-rank "$JOB_COMPLETION_INDEX" --master-addr train-0.train train.py
          env:
            - {name: RANKWATCH_SERVER, value: "http://rankwatch:8642"}
            - {name: RANKWATCH_JOB, value: train}
            - name: RANKWATCH_NODE_NAME  # so that faults count against the node, not the pod
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: RANKWATCH_TOKEN
              valueFrom:
                secretKeyRef: {name: rankwatch-report, key: token}
          securityContext:
            capabilities:
              add: [SYS_PTRACE]  # optional: for the stack of a rank that is stopped or holds the GIL
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
