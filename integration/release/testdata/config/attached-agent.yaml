kubeconfig: in-cluster
server: https://hq.example:9345
disable-kubelet: true
server-ca-file: /etc/postern/ca.crt
service-account-token-file: ""
client-cert-file: /etc/postern/node.crt
client-key-file: /etc/postern/node.key
