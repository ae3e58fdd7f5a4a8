# For kube-apiserver --egress-selector-config-file: Konnectivity's gRPC on the server's egress-grpc-socket.
apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
  - name: cluster
    connection:
      proxyProtocol: GRPC
      transport:
        uds:
          udsName: /etc/kubernetes/postern/grpc.sock
