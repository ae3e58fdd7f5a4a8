# /etc/postern/config.yaml on each control-plane machine of a cluster that already exists.
# docs/attached.md has the steps, and attached/ the manifests.

# Its user needs the roles in attached/rbac.yaml.
kubeconfig: /etc/postern/kubeconfig.yaml

# The same on every server, and known to no node: the servers' CA follows from it.
token-file: /etc/postern/token

# The API server needs one of these three. Each has its attached/egress-*.yaml.
egress-socket: /etc/kubernetes/postern/http-connect.sock
egress-grpc-socket: /etc/kubernetes/postern/grpc.sock
# egress-listen: 127.0.0.1:8131

# attached/server-pod.yaml probes this.
metrics-address: 127.0.0.1:9654

# If the agents' address leads to one server at a time, as a virtual IP does:
# advertise-address: 192.0.2.10

# If only some nodes run an agent:
# egress-relay: true
# egress-relay-selector: node-restriction.kubernetes.io/relay=true
