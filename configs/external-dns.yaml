# Publish a node's outside address and names. They appear in the Node's status,
# in its annotations and in the kubelet's certificate. It suits either role, by
# itself or as a drop-in: /etc/postern/config.yaml.d/external-dns.yaml.

node-external-ip: 203.0.113.20
node-external-dns:
  - node.example.com
  - node.example.net
