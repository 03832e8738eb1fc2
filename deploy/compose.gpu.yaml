# One replica, with an engine on each GPU. The host needs NVIDIA driver 580 or later.
services:
  triton:
    build: { context: .., target: gpu }
    deploy:
      replicas: 1
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
