# A server as a static pod, beside each API server: /etc/kubernetes/manifests/postern-server.yaml.
# It reads /etc/postern/config.yaml (see ../attached-server.yaml). User 65532 must own its three directories.
apiVersion: v1
kind: Pod
metadata:
  name: postern-server
  namespace: kube-system
  labels: {app.kubernetes.io/name: postern-server}
spec:
  hostNetwork: true
  priorityClassName: system-node-critical
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: server
      # Built from configs/Dockerfile; name your registry's copy.
      image: postern:dev
      args: [server, --data-dir=/var/lib/postern]
      readinessProbe:
        httpGet: {host: 127.0.0.1, path: /readyz, port: 9654}
        periodSeconds: 5
        timeoutSeconds: 5
      # This holds while the API server is down: a restart would lose the route index.
      livenessProbe:
        httpGet: {host: 127.0.0.1, path: /healthz, port: 9654}
        periodSeconds: 20
        timeoutSeconds: 10
      resources:
        requests: {cpu: 50m, memory: 128Mi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: config, mountPath: /etc/postern, readOnly: true}
        - {name: sockets, mountPath: /etc/kubernetes/postern}
        - {name: data, mountPath: /var/lib/postern}
  volumes:
    - name: config
      hostPath: {path: /etc/postern, type: Directory}
    - name: sockets
      hostPath: {path: /etc/kubernetes/postern, type: Directory}
    - name: data
      hostPath: {path: /var/lib/postern, type: Directory}
