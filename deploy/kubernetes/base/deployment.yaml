apiVersion: apps/v1
kind: Deployment
metadata:
  name: demur
spec:
  selector:
    matchLabels: {app: demur}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: demur}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      # A Service named demur would otherwise set DEMUR_PORT to a URL.
      enableServiceLinks: false
      # Above DEMUR_DRAIN_SECONDS and the 26 s that requests in flight may then take.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: demur}
      initContainers:
        # The models are an image too, so a change is a rollout, and `rollout undo` reverses it.
        - name: models
          image: demur-models:1
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /opt/demur/models}
      containers:
        - name: demur
          image: demur:cpu
          ports:
            - {name: http, containerPort: 8000}
          env:
            # Time for the endpoints to drop this pod before it stops listening.
            - {name: DEMUR_DRAIN_SECONDS, value: "8"}
          envFrom:
            - secretRef: {name: demur}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {cpu: "2", memory: 2Gi}
          # The port opens only when every model is loaded and warm. This allows five minutes.
          startupProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /opt/demur/models, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: scratch, emptyDir: {sizeLimit: 256Mi}}
