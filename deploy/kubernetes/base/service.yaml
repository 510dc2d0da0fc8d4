apiVersion: v1
kind: Service
metadata:
  name: demur
spec:
  selector: {app: demur}
  ports:
    - {name: http, port: 80, targetPort: http}
