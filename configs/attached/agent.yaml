# An agent on every node. Apply rbac.yaml first, and say where the servers are:
#
#   kubectl -n postern-system create configmap postern-agent \
#     --from-literal=server=https://192.0.2.10:9345 \
#     --from-file=ca.crt=/var/lib/postern/server/tls/tunnel-ca.crt
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: postern-agent, namespace: postern-system}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: postern-agent}
  updateStrategy:
    type: RollingUpdate
    # The new agent holds a session to every server before the old one drains.
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: postern-agent}
    spec:
      serviceAccountName: postern-agent
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - operator: Exists
      # The servers' name must resolve while the cluster's DNS is down.
      dnsPolicy: Default
      # A Service named postern would otherwise set POSTERN_* variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          # Built from configs/Dockerfile; name your registry's copy.
          image: postern:dev
          command: [/postern-agent]
          args:
            - --kubeconfig=in-cluster
            - --service-account-token-file=/var/run/secrets/postern/token
            - --server-ca-file=/var/run/secrets/postern/ca.crt
            - --data-dir=/var/lib/postern
            - --metrics-address=:9654
          env:
            - name: POSTERN_SERVER
              valueFrom: {configMapKeyRef: {name: postern-agent, key: server}}
            - name: POSTERN_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POSTERN_NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
          ports:
            - {name: metrics, containerPort: 9654}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: credentials, mountPath: /var/run/secrets/postern, readOnly: true}
            - {name: data, mountPath: /var/lib/postern}
      volumes:
        - name: credentials
          projected:
            sources:
              # The kubelet renews it daily, so it outlasts an API outage of a day.
              - serviceAccountToken: {path: token, audience: postern, expirationSeconds: 172800}
              - configMap:
                  name: postern-agent
                  items: [{key: ca.crt, path: ca.crt}]
        - name: data
          emptyDir: {}
