//go:build linux

package release

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/postern-project/postern/integration/lab"
)

const (
	// longLifetime is nearly that of the CAs, so that recorded certificates and tokens stay valid for ten years.
	longLifetime = "87000h"

	storedObjects = `
{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "kept"}, "data": {"by": "the release"}}
{"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "kept"}, "data": {"by": "c2VjcmV0"}}`
)

// With -record the release takes these steps, and what it leaves becomes testdata.
func TestNewClusterHasTheReleasedMetricsAndStoredFields(t *testing.T) {
	if !*record {
		t.Parallel() // a recording must end before the tests that read it start
	}
	_, hq, edge := storedHosts(t)
	if *record {
		onRelease(hq)
		onRelease(edge)
	}
	server := hq.StartServer(t, with(bare, metricsFlag, "--certificate-lifetime="+longLifetime)...)
	agent := edge.StartAgent(t, server, "--disable-kubelet", metricsFlag)
	server.Apply(t, storedObjects)
	server.StandInNode(t, edge)
	server.StandInPod(t, edge, "web")
	reachPod(t, server, "web")
	joinToken := hq.Postern(t, "token", "create", "--ttl="+longLifetime, "--description=kept").OK(t)
	hq.Postern(t, "etcd-snapshot", "save", "--name=released", "--etcd-snapshot-compress").OK(t)

	keepsFacts(t, "metrics-hq.txt", func() []string { return metricFacts(t, hq) })
	keepsFacts(t, "metrics-edge.txt", func() []string { return metricFacts(t, edge) })
	keepsFacts(t, "stored-fields.txt", func() []string {
		return slices.Concat(fileFields(t, hq), fileFields(t, edge), etcdFields(t, hq))
	})
	if !*record {
		return
	}
	writeTestdata(t, "join-token", joinToken)
	writeTestdata(t, "service-account-token", server.Kubectl(t, "create", "token", "default", "--duration="+longLifetime).OK(t))
	agent.Stop(t)
	server.Stop(t)
	for _, h := range []*lab.Host{hq, edge} {
		h.Run(t, "tar", "-czSf", testdata("data-"+h.Name+".tar.gz"), "-C", h.DataDir, "--exclude=./logs", "--exclude=policy-cache", "--exclude=*.tmp", ".").OK(t)
	}
}

// keepsFacts waits until each line of a baseline is among those that list returns. Some are written in the background.
func keepsFacts(t *testing.T, baseline string, list func() []string) {
	t.Helper()
	if *record {
		writeTestdata(t, baseline, strings.Join(slices.Compact(slices.Sorted(slices.Values(list()))), "\n")+"\n")
	}
	lines := strings.Split(strings.TrimSpace(readFile(t, testdata(baseline))), "\n")
	lab.Within(t, time.Minute, "all that is in "+baseline, func() error {
		now := list()
		if lines = slices.DeleteFunc(lines, func(line string) bool { return slices.Contains(now, line) }); len(lines) > 0 {
			return fmt.Errorf("the release had %q", lines)
		}
		return nil
	})
}

// fileFields lists the data format, and the fields of each JSON file in the data directory.
func fileFields(t *testing.T, h *lab.Host) []string {
	fields := []string{"format " + strings.TrimSpace(readFile(t, h.DataDir, "format"))}
	must(t, filepath.WalkDir(h.DataDir, func(path string, _ os.DirEntry, _ error) error {
		if filepath.Ext(path) == ".json" {
			fields = append(fields, jsonFields(strings.TrimPrefix(path, h.DataDir+"/")+" ", []byte(readFile(t, path)))...)
		}
		return nil
	}))
	return fields
}

// etcdFields lists the kinds of key that Postern keeps in etcd, and the fields of their values.
func etcdFields(t *testing.T, h *lab.Host) (fields []string) {
	const prefix = "/postern/"
	response, err := h.Etcd(t).Get(t.Context(), prefix, clientv3.WithPrefix())
	must(t, err)
	for _, pair := range response.Kvs {
		kind, _, _ := strings.Cut(strings.TrimPrefix(string(pair.Key), prefix), "/")
		fields = append(fields, jsonFields("etcd "+prefix+kind+" ", pair.Value)...)
	}
	return fields
}

func jsonFields(path string, text []byte) []string {
	fields := []string{strings.TrimSpace(path)}
	var object map[string]json.RawMessage
	var list []json.RawMessage
	if json.Unmarshal(text, &object) == nil {
		for name, value := range object {
			fields = append(fields, jsonFields(path+"."+name, value)...)
		}
	} else if json.Unmarshal(text, &list) == nil {
		for _, value := range list {
			fields = append(fields, jsonFields(path+"[]", value)...)
		}
	}
	return fields
}
