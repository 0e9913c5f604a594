# every-service.yaml adds the image, the connection to NATS and the probes.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: turnstream-api
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: turnstream-api}
  template:
    metadata:
      labels: {app.kubernetes.io/name: turnstream-api}
    spec:
      containers:
        - name: turnstream
          args: [serve, --only, api, --http, "0.0.0.0:8080"]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: turnstream-turns
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: turnstream-turns}
  template:
    metadata:
      labels: {app.kubernetes.io/name: turnstream-turns}
    spec:
      containers:
        - name: turnstream
          args: [serve, --only, turns, --http, "0.0.0.0:8080"]
          env:
            - name: ANTHROPIC_API_KEY
              valueFrom: {secretKeyRef: {name: turnstream, key: ANTHROPIC_API_KEY, optional: true}}
            - name: OPENAI_API_KEY
              valueFrom: {secretKeyRef: {name: turnstream, key: OPENAI_API_KEY, optional: true}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: turnstream-compaction
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: turnstream-compaction}
  template:
    metadata:
      labels: {app.kubernetes.io/name: turnstream-compaction}
    spec:
      containers:
        - name: turnstream
          args: [serve, --only, compaction, --http, "0.0.0.0:8080"]
          env:
            - name: ANTHROPIC_API_KEY
              valueFrom: {secretKeyRef: {name: turnstream, key: ANTHROPIC_API_KEY, optional: true}}
            - name: OPENAI_API_KEY
              valueFrom: {secretKeyRef: {name: turnstream, key: OPENAI_API_KEY, optional: true}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: turnstream-fanout
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: turnstream-fanout}
  template:
    metadata:
      labels: {app.kubernetes.io/name: turnstream-fanout}
    spec:
      containers:
        - name: turnstream
          args: [serve, --only, fanout, --http, "0.0.0.0:8080"]
          env:
            - name: TURNSTREAM_HTTP_TOKEN
              valueFrom: {secretKeyRef: {name: turnstream, key: HTTP_TOKEN}}
            - {name: TURNSTREAM_HTTP_HOSTS, value: turnstream}  # Add every name that the gateway is reached by.
---
apiVersion: v1
kind: Service
metadata:
  name: turnstream
spec:
  selector: {app.kubernetes.io/name: turnstream-fanout}
  ports:
    - {name: http, port: 80, targetPort: http}
