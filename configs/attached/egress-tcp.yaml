# For kube-apiserver --egress-selector-config-file: HTTP CONNECT over mutual TLS to the server's egress-listen.
# Copy the three files from server/tls in its data directory. They suit every server with the same token.
apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
  - name: cluster
    connection:
      proxyProtocol: HTTPConnect
      transport:
        tcp:
          url: https://127.0.0.1:8131
          tlsConfig:
            caBundle: /etc/kubernetes/postern/egress-ca.crt
            clientCert: /etc/kubernetes/postern/egress-client.crt
            clientKey: /etc/kubernetes/postern/egress-client.key
