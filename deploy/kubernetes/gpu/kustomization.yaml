apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - {name: demur, newTag: cuda}
patches:
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: demur
      spec:
        # A rollout must not wait for a spare GPU.
        strategy:
          rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: demur
                env:
                  # Without a working GPU the pod fails, and does not fall back to the CPU.
                  - {name: DEMUR_DEVICE, value: cuda}
                resources:
                  requests: {memory: 2Gi}
                  limits: {nvidia.com/gpu: 1, memory: 6Gi}
