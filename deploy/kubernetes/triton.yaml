# Needs the Secret "meanflow" with the key "api-key", and the claim "meanflow-models" with ckpt.pt.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: meanflow-triton
spec:
  replicas: 2
  # A new replica takes over the GPU of an old one. By default it would wait for a spare GPU.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  progressDeadlineSeconds: 2400 # longer than the startup probe allows for the export
  selector:
    matchLabels: { app: meanflow-triton }
  template:
    metadata:
      labels: { app: meanflow-triton }
      # Only a replica's built-in gateway reports its failed updates.
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      # Service links would set MEANFLOW_PORT, which the CLI reads as --port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 70
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001 }
      containers:
        - name: triton
          image: meanflow-serve:gpu
          # The replica's built-in gateway serves the probes.
          args: [serve, /models/ckpt.pt, --log-format, json]
          env:
            - name: MEANFLOW_API_KEY
              valueFrom:
                secretKeyRef: { name: meanflow, key: api-key }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { nvidia.com/gpu: 1 }
          # The port opens once the model is exported and loaded, and has passed the parity check.
          startupProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: { path: /health/ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: home, mountPath: /home/meanflow }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: meanflow-models, readOnly: true }
        - name: home # preserves the export cache across container restarts
          emptyDir: {}
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 4Gi }
---
# Headless, so that a gateway resolves every replica and does its own load balancing.
apiVersion: v1
kind: Service
metadata:
  name: meanflow-triton
spec:
  clusterIP: None
  selector: { app: meanflow-triton }
  ports:
    - { name: grpc, port: 8001, targetPort: grpc }
