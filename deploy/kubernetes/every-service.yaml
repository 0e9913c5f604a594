# What the four Deployments of services.yaml have in common.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: every-service
spec:
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45  # More than workers.drain_s.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: turnstream
          image: turnstream
          env:
            - name: TURNSTREAM_NATS
              value: nats://nats-0.nats:4222,nats://nats-1.nats:4222,nats://nats-2.nats:4222
            - {name: TURNSTREAM_NATS_USER, value: service}
            - name: TURNSTREAM_NATS_PASSWORD
              valueFrom: {secretKeyRef: {name: turnstream, key: SERVICE_PASSWORD}}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 6Gi}  # Four files may be converted at once, in 1 GiB each. That must not kill the pod.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/turnstream/turnstream.toml, subPath: turnstream.toml}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: turnstream}
        - name: tmp
          emptyDir: {}
