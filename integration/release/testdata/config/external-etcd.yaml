token-file: /etc/postern/token
agent-token-file: /etc/postern/agent-token
disable-agent: true
datastore-endpoint: https://etcd-1.example:2379,https://etcd-2.example:2379
datastore-cafile: /etc/postern/etcd-ca.crt
datastore-certfile: /etc/postern/etcd.crt
datastore-keyfile: /etc/postern/etcd.key
