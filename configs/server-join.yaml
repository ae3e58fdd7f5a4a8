# A second or third server. Copy it to /etc/postern/config.yaml.

server: https://postern.example.com:6443

# A copy of server/token from the first server's data directory.
token-file: /etc/postern/token

# The mode, the networks and the domain must be those of the first server.
egress-selector-mode: pod

disable-agent: true
tls-san:
  - postern.example.com
metrics-address: 127.0.0.1:9654
