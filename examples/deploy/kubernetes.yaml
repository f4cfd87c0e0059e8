# One image in two roles: web pods publish, and worker pods run the deliveries.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 2
  selector:
    matchLabels: { app: web }
  template:
    metadata:
      labels: { app: web }
    spec:
      # Must exceed the preStop wait + drain_timeout + cancel_timeout + 1 s: 5 + 20 + 3 + 1.
      terminationGracePeriodSeconds: 30
      containers:
        - name: web
          image: your-image
          ports:
            - containerPort: 3000
          env:
            - name: SIDEWORK__STORE__URL
              valueFrom:
                secretKeyRef: { name: database, key: url }
            - { name: SIDEWORK__STORE__CONSUME, value: "false" }
            - { name: SIDEWORK__SHUTDOWN__DRAIN_TIMEOUT, value: 20s }
            - { name: SIDEWORK__SHUTDOWN__CANCEL_TIMEOUT, value: 3s }
          # A route that answers from `handle.health()`.
          readinessProbe:
            httpGet: { path: /health, port: 3000 }
            periodSeconds: 2
          lifecycle:
            # Requests keep coming for a moment after the pod is told to stop.
            preStop:
              sleep: { seconds: 5 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  replicas: 2
  selector:
    matchLabels: { app: worker }
  template:
    metadata:
      labels: { app: worker }
    spec:
      # Must exceed drain_timeout + cancel_timeout + 1 s: 55 + 3 + 1.
      terminationGracePeriodSeconds: 60
      containers:
        - name: worker
          image: your-image
          env:
            - name: SIDEWORK__STORE__URL
              valueFrom:
                secretKeyRef: { name: database, key: url }
            - { name: SIDEWORK__SHUTDOWN__DRAIN_TIMEOUT, value: 55s }
            - { name: SIDEWORK__SHUTDOWN__CANCEL_TIMEOUT, value: 3s }
