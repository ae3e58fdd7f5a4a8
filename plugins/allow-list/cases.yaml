# postern policy test allow-list.wasm cases.yaml
settings:
  rules:
    - namespaces: [kube-system]
    - namespaces: [cert-manager]
      labels: {app: webhook}
      ports: [10250, 9400-9410]
    - hosts: [login.example.com]
      ports: 443
    - networks: [203.0.113.0/24]
      ports: 8443
cases:
  - name: any pod of an allowed namespace
    request: {ip: 10.42.1.7, port: 4443, kind: pod, pod: {namespace: kube-system, name: metrics-server}}
    expect: {action: pass}
  - name: a pod with the labels, on a listed port
    request: &webhook
      ip: 10.42.1.8
      port: 9402
      kind: pod
      pod: {namespace: cert-manager, name: webhook-0, labels: {app: webhook, version: 1}}
    expect: {action: pass}
  - name: the same pod on another port
    request: {<<: *webhook, port: 22}
    expect: {action: deny, reason: no rule allows pod cert-manager/webhook-0 on port 22}
  - name: the same pod without the labels
    request: {<<: *webhook, pod: {namespace: cert-manager, name: webhook-0, labels: {app: other}}}
    expect: {action: deny}
  - name: the same labels in another namespace
    request: {<<: *webhook, pod: {namespace: default, name: webhook-0, labels: {app: webhook}}}
    expect: {action: deny}
  - name: a hostNetwork pod of an allowed namespace
    request: {ip: 192.0.2.11, port: 4443, kind: node-port, pod: {namespace: kube-system, name: cni, host-network: true}}
    expect: {action: pass}
  - name: a node's port with no known pod
    request: {ip: 192.0.2.11, port: 22, kind: node-port, node: {name: edge-1}}
    expect: {action: deny, reason: 192.0.2.11 on port 22}
  - name: kubelets are always allowed
    request: &kubelet {ip: 192.0.2.11, port: 10250, kind: kubelet, node: {name: edge-1}}
    expect: {action: pass}
  - name: but not as a Service's endpoint
    request: {<<: *kubelet, host: 10.43.0.9, service: {namespace: default, name: trap}}
    expect: {action: deny}
  - name: a Service is judged by its endpoints
    request: &service {ip: 10.43.0.9, port: 443, kind: service, service: {namespace: default, name: web}}
    expect: {action: pass}
  - name: in disabled mode there are none, so the Service itself is judged
    request: {<<: *service, mode: disabled}
    expect: {action: deny, reason: Service default/web}
  - name: an allowed Service in disabled mode
    request: {<<: *service, mode: disabled, service: {namespace: kube-system, name: metrics-server}}
    expect: {action: pass}
  - name: a pod that the server has not heard of yet
    request: {ip: 10.42.9.9, port: 443, in-cluster-cidr: true}
    expect: {action: unavailable}
  - name: a listed host, wherever it resolves to
    request: {host: login.example.com, ip: 198.51.100.1, port: 443}
    expect: {action: pass}
  - name: another host
    request: {host: other.example.com, port: 443}
    expect: {action: deny, reason: other.example.com}
  - name: a name that may resolve into a listed network is not left to a later policy
    request: {host: hook.example.com, port: 8443}
    expect: {action: direct, reason: resolved on the server}
  - name: and does
    request: {host: hook.example.com, ip: 203.0.113.5, port: 8443}
    expect: {action: pass}
  - name: and does not
    request: {host: hook.example.com, ip: 198.51.100.1, port: 8443}
    expect: {action: deny, reason: 198.51.100.1}
  - name: without rules, pods are allowed
    settings: {}
    request: *webhook
    expect: {action: pass}
  - name: without rules, the outside is not
    settings: {}
    request: {host: login.example.com, port: 443}
    expect: {action: deny}
  - name: an empty list allows no pod
    settings: {rules: []}
    request: *webhook
    expect: {action: deny}
  - name: a rule that names no destination
    settings: {rules: [{ports: [443]}]}
    expect: {refusal: "rule 1 needs namespaces, networks or hosts"}
  - name: a mistyped key
    settings: {rules: [{namespace: [default]}]}
    expect: {refusal: unknown setting "namespace"}
