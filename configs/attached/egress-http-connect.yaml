# For kube-apiserver --egress-selector-config-file: HTTP CONNECT on the server's egress-socket.
# Prefer this one: bytes pass through with no framing.
apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
  - name: cluster
    connection:
      proxyProtocol: HTTPConnect
      transport:
        uds:
          udsName: /etc/kubernetes/postern/http-connect.sock
