# The first server of a cluster. Copy it to /etc/postern/config.yaml.
# docs/configuration.md lists every key.

# Reach pods through their node's tunnel too, and not only kubelets.
egress-selector-mode: pod

# Run no pods here. The server then needs no route to the nodes, and no root.
disable-agent: true

# Each further name or address at which nodes and kubectl reach this server.
tls-san:
  - postern.example.com

# Behind NAT, the address that nodes can reach.
# advertise-address: 203.0.113.10

# /metrics, /healthz and /readyz. The port has no authentication.
metrics-address: 127.0.0.1:9654

# A snapshot every six hours, kept for a week. A restore also needs
# server/token from the data directory, so keep a copy of it elsewhere.
etcd-snapshot-schedule-cron: "0 */6 * * *"
etcd-snapshot-retention: 28
etcd-snapshot-compress: true
