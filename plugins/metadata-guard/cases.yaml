# postern policy test metadata-guard.wasm cases.yaml
# The cases only ask the module. Nothing is dialled.
cases:
  - name: the usual metadata address
    request: {ip: 169.254.169.254, port: 80}
    expect: {action: deny, reason: 169.254.169.254 is a link-local address}
  - name: the same, IPv4-mapped
    request: {host: "::ffff:169.254.169.254", port: 80}
    expect: {action: deny}
  - name: the same, through NAT64
    request: {ip: "64:ff9b::a9fe:a9fe", port: 80}
    expect: {action: deny, reason: 169.254.169.254}
  - name: IPv6 link-local
    request: {ip: "fe80::1", port: 443}
    expect: {action: deny, reason: link-local}
  - name: a metadata service that is not link-local
    request: {ip: "fd00:ec2::254", port: 80}
    expect: {action: deny, reason: metadata service}
  - name: a metadata service's name
    request: {host: Metadata.Google.Internal., port: 80}
    expect: {action: deny, reason: metadata service}
  - name: a harmless name, before it is resolved
    request: {host: webhook.example.com, port: 443}
    expect: {action: pass}
  - name: a harmless name that resolves to a link-local address
    request: {host: webhook.example.com, ip: 169.254.169.254, port: 443}
    expect: {action: deny}
  - name: a Service whose endpoint is link-local
    request:
      {host: 10.43.0.9, asked-port: 443, ip: 169.254.169.254, port: 80, service: {namespace: default, name: trap}}
    expect: {action: deny}
  - name: a node that claims a link-local address
    request: {ip: 169.254.169.254, port: 80, kind: kubelet, node: {name: edge-1}}
    expect: {action: deny}
  - name: a node that is named like a metadata service
    request: {host: metadata, ip: 192.0.2.11, port: 10250, kind: kubelet, node: {name: metadata}}
    expect: {action: pass}
  - name: a pod
    request: {ip: 10.42.1.7, port: 8443, kind: pod, pod: {namespace: default, name: web}}
    expect: {action: pass}
---
settings:
  allow: [169.254.20.10]
  deny: [127.0.0.0/8, 0.0.0.0, "::1", "::"]
cases:
  - name: an exception
    request: {ip: 169.254.20.10, port: 53}
    expect: {action: pass}
  - name: the exception's neighbour
    request: {ip: 169.254.20.11, port: 53}
    expect: {action: deny}
  - name: a further network
    request: {host: localhost, ip: 127.0.0.1, port: 2379}
    expect: {action: deny, reason: denied network}
  - name: a mistyped network
    settings: {allow: [169.254.20/24]}
    expect: {refusal: '"169.254.20/24" is not an address or a network'}
