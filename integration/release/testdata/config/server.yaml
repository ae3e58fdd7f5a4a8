data-dir: /srv/postern
debug: true
log-format: json
token: server-secret
server: hq.example
node-name: hq-2
node-ip: [192.0.2.10, "2001:db8::10"]
node-external-ip: 203.0.113.10
node-internal-dns: hq-2.internal
node-external-dns: hq-2.example
node-label: site=hq,floor=2
node-taint: [quiet=yes:NoSchedule]
kube-bin-dir: /opt/kubernetes
metrics-address: 127.0.0.1:9654
enable-pprof: true
egress-allow: ["192.168.50.0/24:443,8000-8100"]
container-runtime-endpoint: unix:///run/crio/crio.sock
pause-image: registry.example/pause:3.10
cni-bin-dir: /opt/cni/bin
resolv-conf: /etc/resolv.conf
kubelet-arg: [max-pods=50]
kube-proxy-arg: [v=2]
disable-kube-proxy: true
bind-address: 192.0.2.10
https-listen-port: 7443
supervisor-port: 9345
advertise-address: 203.0.113.10
tls-san: [hq.example, 203.0.113.1]
agent-token: agent-secret
cluster-cidr: [10.52.0.0/16, "fd00:52::/56"]
service-cidr: [10.53.0.0/16, "fd00:53::/112"]
cluster-dns: 10.53.0.53
cluster-domain: shops.local
flannel-backend: host-gw
disable: [coredns, traefik]
write-kubeconfig: /etc/postern/admin.yaml
write-kubeconfig-mode: 0640
kube-apiserver-arg: [v=2, enable-admission-plugins+=AlwaysPullImages]
kube-controller-manager-arg: [node-monitor-grace-period=2m]
kube-scheduler-arg: [v=2]
disable-scheduler: true
disable-controller-manager: true
certificate-lifetime: 720h
egress-selector-mode: pod
egress-socket: /run/postern/egress.sock
plugins-dir: /srv/policies
access-log: /var/log/postern-access.log
policies:
  no-ssh:
    mode: monitor
    on-failure: pass
    timeout: 50ms
    memory-limit: 32Mi
    sha256: 0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
    settings: {ports: [22]}
  defaults: {}
etcd-arg: [quota-backend-bytes=4294967296]
etcd-expose-metrics: true
etcd-disable-snapshots: true
etcd-snapshot-schedule-cron: 0 3 * * *
etcd-snapshot-name: nightly
etcd-snapshot-dir: /srv/snapshots
etcd-snapshot-retention: 7
etcd-snapshot-compress: true
etcd-s3: true
etcd-s3-endpoint: s3.example:9000
etcd-s3-region: eu-west-1
etcd-s3-timeout: 1m
etcd-s3-retention: 30
etcd-s3-bucket: backups
etcd-s3-folder: shops
etcd-s3-endpoint-ca: /etc/postern/s3-ca.crt
etcd-s3-proxy: http://proxy.example:3128
etcd-s3-bucket-lookup-type: path
etcd-s3-access-key: access
etcd-s3-secret-key: secret
etcd-s3-session-token: session
etcd-s3-skip-ssl-verify: true
etcd-s3-insecure: false
cluster-init: false
cluster-reset: false
cluster-reset-restore-path: ""
