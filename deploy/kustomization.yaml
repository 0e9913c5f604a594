# kubectl apply -k deploy. The secret `turnstream` has to exist: see docs/operations.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - kubernetes/nats.yaml
  - kubernetes/services.yaml
patches:
  - path: kubernetes/every-service.yaml
    target: {kind: Deployment}
configMapGenerator:
  - name: nats
    files: [nats/cluster.conf, nats/roles.conf, nats/tls.conf]
  - name: turnstream
    files: [turnstream.toml]
images:
  - name: turnstream
    newName: turnstream  # Where you pushed the image.
    newTag: 0.3.0
