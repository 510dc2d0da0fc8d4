# Two pods with a GPU each. The claim demur-training, which both mount, holds the data and gets the model.
apiVersion: v1
kind: Service
metadata:
  name: demur-training
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: demur-training}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: demur-training
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A new pod resumes from the checkpoint beside --out.
  backoffLimit: 6
  template:
    metadata:
      labels: {app: demur-training}
    spec:
      subdomain: demur-training
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: train
          image: demur:train
          env:
            # Without a working GPU the Job fails, and does not spend its hour on the CPU.
            - {name: DEMUR_DEVICE, value: cuda}
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          command: [torchrun]
          args:
            - --nnodes=2
            - --nproc-per-node=1
            - --node-rank=$(NODE_RANK)
            - --master-addr=demur-training-0.demur-training
            - --master-port=29500
            - --module
            - demur
            - train
            - /data/train.json
            - --out=/data/pose.onnx
            - --minutes=60
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {nvidia.com/gpu: 1, memory: 16Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: demur-training}}
        - {name: scratch, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
