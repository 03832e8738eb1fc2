apiVersion: apps/v1
kind: Deployment
metadata:
  name: meanflow-gateway
spec:
  replicas: 2
  selector:
    matchLabels: { app: meanflow-gateway }
  template:
    metadata:
      labels: { app: meanflow-gateway }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      # Service links would set MEANFLOW_PORT, which the CLI reads as --port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      securityContext: { runAsNonRoot: true, runAsUser: 10001 }
      containers:
        - name: gateway
          image: meanflow-serve:cpu
          args: [serve, --triton, "meanflow-triton:8001", --log-format, json]
          env:
            - name: MEANFLOW_API_KEY
              valueFrom:
                secretKeyRef: { name: meanflow, key: api-key }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "1", memory: 256Mi }
          startupProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 2
            failureThreshold: 30
          readinessProbe:
            httpGet: { path: /health/ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            timeoutSeconds: 5
          lifecycle:
            preStop: # wait until the Service stops routing requests to this pod
              exec: { command: [sleep, "5"] }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
---
apiVersion: v1
kind: Service
metadata:
  name: meanflow
spec:
  selector: { app: meanflow-gateway }
  ports:
    - { name: http, port: 80, targetPort: http }
