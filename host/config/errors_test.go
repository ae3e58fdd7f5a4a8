package config

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestBadInputGetsOneLineWithCauseAndCure(t *testing.T) {
	bomb := "policies:\n  a:\n    settings:\n      l0: &l0 [x, x, x, x, x, x, x, x]\n"
	for i := 1; i < 5; i++ {
		bomb += fmt.Sprintf("      l%d: &l%d [%s]\n", i, i, strings.Repeat(fmt.Sprintf("*l%d,", i-1), 8))
	}
	tokenFile := func(text string) host {
		return host{files: map[string]string{"t": text}, args: []string{"--token-file=t"}}
	}
	for _, c := range []struct {
		host host
		want string
	}{
		{file("debug: true\n\nkublet-arg: a=b"), `config.yaml:3: unknown key "kublet-arg"; did you mean "kubelet-arg"?`},
		{file("Node_Name: a"), `did you mean "node-name"?`},
		{file("--token: a"), `did you mean "token"?`},
		{file("selector-mode: pod"), `did you mean "egress-selector-mode"?`},
		{file("egress-selector-mode: pods"), `config.yaml:1: egress-selector-mode: "pods" is not one of disabled, agent, pod, cluster`},
		{host{args: []string{"--egress-selector-mode=x"}}, `--egress-selector-mode: "x" is not one of disabled, agent, pod, cluster`},
		{host{env: []string{"POSTERN_DEBUG=maybe"}}, `POSTERN_DEBUG: debug: "maybe" is neither true nor false`},
		{file("write-kubeconfig-mode: 999"), "not an octal file mode"},
		{file("write-kubeconfig-mode: 4755"), "not an octal file mode"},
		{file("https-listen-port: 70000"), "not a port"},
		{file("node-ip:\n- 192.0.2.1\n- 192.0.2"), "config.yaml:3: node-ip"},
		{file("node-ip: 192.0.2.1,192.0.2.2"), "at most one IPv4"},
		{file("advertise-address: 0.0.0.0"), "not the address of one host"},
		{file("node-name: [a, b]"), "takes a single value"},
		{file("node-name+: a"), "only a list can be appended to"},
		{file("node-name: my_host"), "not a DNS name"},
		{file("node-label: {a: b}"), "write pairs as name=value"},
		{file("node-label: a=b c"), "key=value"},
		{file("node-taint: a=b"), "must end in :NoSchedule"},
		{file("kubelet-arg: max-pods 200"), "name=value"},
		{file("tls-san: https://example.test"), "leave out any scheme"},
		{file("metrics-address: 9090"), "HOST:PORT"},
		{file("server: http://example.test"), "https://"},
		{file("server: https://me:hunter2@example.test"), "set token instead"},
		{file("server: https://a.test:6443,https://b.test:6443"), "config.yaml:1: server"},
		{host{role: RoleAgent}, "an agent needs a server"},
		{file("cluster-cidr: 10.0.0.0/8"), "config.yaml:1: cluster-cidr: service-cidr 10.43.0.0/16 overlaps"},
		{file("cluster-cidr: fd00::/56\nservice-cidr: 10.43.0.0/16"), "same IP family"},
		{file("cluster-dns: 10.1.1.1"), "outside service-cidr"},
		{file("service-cidr: 10.43.0.0/30"), "too small"},
		{file("flannel-backend: ipsec"), "not one of vxlan, host-gw, wireguard-native, none"},
		{file("etcd-snapshot-schedule-cron: '61 * * * *'"), "not a cron expression"},
		{file("etcd-snapshot-schedule-cron: TZ=UTC"), "not a cron expression"},
		{file("etcd-snapshot-schedule-cron: 0 0 30 2 *"), "never comes"},
		{file("etcd-snapshot-name: ../x"), "plain file name"},
		{file("etcd-snapshot-retention: -1"), "0 or more"},
		{file("etcd-s3: true"), "set etcd-s3-bucket"},
		{file("etcd-s3-timeout: 300"), "with a unit"},
		{file("cluster-reset-restore-path: x"), "--cluster-reset"},
		{file("datastore-endpoint: mysql://me:hunter2@tcp(db)/k3s"), "no SQL"},
		{file("datastore-keyfile: k"), "or neither"},
		{file("vpn-auth: name=tailscale"), "pod traffic would travel outside the VPN"},
		{file("system-default-registry: https://registry.example.com"), "takes no scheme"},
		{host{args: []string{"--rootless"}}, "--rootless: Postern lacks"},
		{file("egress-allow: 192.0.2.0/24:0"), "not a port"},
		{file("debug: true\ndebug: false"), `config.yaml:2: "debug" is already set on line 1`},
		{file("debug: true\n---\ndebug: false"), "already set on line 1"},
		{file("debug: true\n\t\nnode-name: a"), "config.yaml:2: indented with a tab"},
		{file("node-label:\n\t- a=b"), "config.yaml:2: indented with a tab"},
		{file("node-label:\n\u00a0\u00a0- a=b"), "config.yaml:2: holds a no-break space"},
		{file("debug: true\ntoken:\u00a0hunter2"), "config.yaml:2: holds a no-break space"},
		{file("```yaml\ndebug: true\n```"), "config.yaml:1: a Markdown code fence"},
		{file("token: hunter2\n  debug: true"), "config.yaml:2: not valid YAML"},
		{file("token=hunter2"), `"key: value"`},
		{file("token=hunter2: x"), `after "token"`},
		{file("debug: true\ntoken: *hunter2"), "config.yaml:2: put quotes"},
		{file("token: !hunter2"), "put quotes"},
		{file("token: &hunter2"), "put quotes"},
		{file("token: “hunter2”"), "typographic quotes"},
		{file("token: {{ hunter2 }}"), "expected plain values"},
		{file(`token: "hunter2\nx"`), "one line"},
		{file("token: K10abc::server:hunter2"), "CA hash"},
		{file("node-name: caf\xe9"), "line 1 is not valid UTF-8"},
		{file("apiVersion: v1\nkind: Config"), "not a Postern config file"},
		{file(strings.Repeat("#", maxFileSize+1)), "larger than the limit"},
		{file("tls-san: " + strings.Repeat("a,", maxListSize+1)), "limit of 1024 values"},
		{file("policies: [a]"), "expected module names"},
		{file("policies:\n  a.wasm:"), `write "a"`},
		{file("policies:\n  a:\n    timout: 1s"), `config.yaml:3: policies.a: unknown option "timout"; did you mean "timeout"?`},
		{file("policies:\n  a:\n    timeout: 1m"), "above the limit"},
		{file("policies:\n  a:\n    memory-limit: 64"), "between 64Ki and 4Gi"},
		{file("policies:\n  a:\n    sha256: abc"), "64 hex digits"},
		{file("policies:\n  a:\n    settings: &s {self: *s}"), "config.yaml:3: this alias stands inside"},
		{file("policies: {a: {settings: " + strings.Repeat("{a: ", 40) + strings.Repeat("}", 42)), "nested more than"},
		{file(bomb), "larger than the limit"},
		{host{args: []string{"--token-file=absent"}}, "no such file"},
		{tokenFile("\n"), "is empty"},
		{tokenFile("hunter2\nhunter2"), "2 lines"},
		{host{args: []string{"--config=."}}, "is a directory"},
	} {
		_, err := c.host.load(t)
		if err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), "\n") || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("got %v\nwant one line with %q and no secret", err, c.want)
		}
	}
}

func TestEveryBadValueIsReportedAtOnce(t *testing.T) {
	_, err := file("debug: 2\nnode-ip: x\ncluster-cidr: y").load(t)
	if err == nil || strings.Count(err.Error(), "config.yaml:") != 3 {
		t.Errorf("got %v, want three faults", err)
	}
}

func TestEachKindHasACheck(t *testing.T) {
	for _, k := range keys {
		if _, known := checks[k.kind]; !known && !slices.Contains([]string{"", "port", "duration-or-0"}, k.kind) {
			t.Errorf("%s has the unknown kind %q", k.name, k.kind)
		}
		if _, both := lacking[k.name]; both {
			t.Errorf("%s is both offered and lacking", k.name)
		}
	}
}
