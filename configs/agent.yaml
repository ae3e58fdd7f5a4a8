# A node that dials out to its servers. Copy it to /etc/postern/config.yaml.

# One server, or a load balancer. The agent learns of the other servers itself.
server: https://postern.example.com:6443

# A copy of server/agent-token from a server's data directory, or the output of
# `postern token create`.
token-file: /etc/postern/token

node-label:
  - topology.kubernetes.io/zone=shop-12

kubelet-arg:
  - eviction-hard=memory.available<200Mi,nodefs.available<10%

# Besides its kubelet and pods, what the control plane may reach through this node.
# egress-allow:
#   - 192.168.50.0/24:443,8000-8100
