# postern policy test rate-limit.wasm cases.yaml
settings: {per-minute: 120, exempt: [kube-system]}
cases:
  - name: a pod's namespace is counted
    request: &pod {ip: 10.42.1.7, port: 8080, kind: pod, pod: {namespace: shop, name: till}}
    expect: {action: pass, limit: {count: 120, per: 1m, key: namespace shop}}
  - name: an exempt one is not
    request: {<<: *pod, pod: {namespace: kube-system, name: metrics-server}}
    expect: {action: pass}
  - name: nor is a kubelet
    request: {ip: 192.0.2.11, port: 10250, kind: kubelet, node: {name: edge-1}}
    expect: {action: pass}
  - name: the default
    settings: {}
    request: *pod
    expect: {action: pass, limit: {count: 600, per: 1m, key: namespace shop}}
