apiVersion: v1
kind: Service
metadata:
  name: nats
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # The servers must find each other before any is ready.
  selector: {app.kubernetes.io/name: nats}
  ports:
    - {name: client, port: 4222}
    - {name: cluster, port: 6222}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: nats
spec:
  serviceName: nats
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: nats}
  template:
    metadata:
      labels: {app.kubernetes.io/name: nats}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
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
            matchLabels: {app.kubernetes.io/name: nats}
      containers:
        - name: nats
          image: nats:2.15.1-alpine
          command: [nats-server, --config, /etc/nats/cluster.conf]
          env:
            - name: NATS_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: SERVICE_PASSWORD
              valueFrom: {secretKeyRef: {name: turnstream, key: SERVICE_PASSWORD}}
            - name: CLIENT_PASSWORD
              valueFrom: {secretKeyRef: {name: turnstream, key: CLIENT_PASSWORD}}
            - name: AUDITOR_PASSWORD
              valueFrom: {secretKeyRef: {name: turnstream, key: AUDITOR_PASSWORD}}
            - name: ROUTE_PASSWORD
              valueFrom: {secretKeyRef: {name: turnstream, key: ROUTE_PASSWORD}}
            - {name: NATS_SERVICE_PASSWORD, value: '"$(SERVICE_PASSWORD)"'}
            - {name: NATS_CLIENT_PASSWORD, value: '"$(CLIENT_PASSWORD)"'}
            - {name: NATS_AUDITOR_PASSWORD, value: '"$(AUDITOR_PASSWORD)"'}
            - {name: NATS_ROUTE_PASSWORD, value: '"$(ROUTE_PASSWORD)"'}
            - name: NATS_ROUTES
              value: >-
                ["nats://route:$(ROUTE_PASSWORD)@nats-0.nats:6222",
                "nats://route:$(ROUTE_PASSWORD)@nats-1.nats:6222",
                "nats://route:$(ROUTE_PASSWORD)@nats-2.nats:6222"]
          ports:
            - {name: client, containerPort: 4222}
            - {name: cluster, containerPort: 6222}
            - {name: monitor, containerPort: 8222}
          # Passes once every stream has caught up, so that a rolling update never has two servers behind.
          startupProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: "/healthz?js-server-only=true", port: monitor}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: "/healthz?js-enabled-only=true", port: monitor}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/nats}
            - {name: data, mountPath: /data}
      volumes:
        - name: config
          configMap: {name: nats}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}  # More than max_file_store.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: nats
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: nats}
---
# Other pods reach only the clients' port, since the monitoring port asks for no password.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: nats
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: nats}
  ingress:
    - ports: [{port: client}]
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: nats}
