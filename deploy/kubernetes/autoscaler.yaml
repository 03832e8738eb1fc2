# Scales the replicas to about 70% engine utilization. Assumes one GPU per replica, and requires
# the recording rule in ../prometheus/rules.yaml. prometheus-adapter exposes that rule's
# result to Kubernetes with these settings:
#
#   externalRules:
#     - seriesQuery: meanflow:busy_engines:sum
#       resources: { namespaced: false }
#       name: { as: meanflow_busy_engines }
#       metricsQuery: max(<<.Series>>)
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: meanflow-triton
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: meanflow-triton }
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric: { name: meanflow_busy_engines }
        target: { type: AverageValue, averageValue: 700m }
  behavior:
    # A new replica takes minutes to export and load its model, so scale down slowly.
    scaleDown: { stabilizationWindowSeconds: 900 }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: meanflow-gateway
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: meanflow-gateway }
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 70 }
