//go:build linux

package datastore

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

// recorder keeps a line for each request to a mock.
type recorder struct {
	mu    sync.Mutex
	lines []string
}

func (r *recorder) add(line string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lines = append(r.lines, line)
}

// take returns the lines so far, and forgets them.
func (r *recorder) take() (lines []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	lines, r.lines = r.lines, nil
	return lines
}

// mockS3 takes every upload, also as a proxy for plain HTTP, and opens no tunnel.
func mockS3(seen *recorder) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		seen.add(fmt.Sprintln(r.Method, r.Host, r.Header.Get("Authorization"), r.Header.Get("X-Amz-Security-Token")))
		switch {
		case r.Method == http.MethodConnect:
			w.WriteHeader(http.StatusForbidden)
		case r.URL.Query().Has("location"):
			fmt.Fprint(w, "<LocationConstraint>eu-north-1</LocationConstraint>")
		case r.Method == http.MethodGet:
			fmt.Fprint(w, "<ListBucketResult></ListBucketResult>")
		}
	})
}

// mockMetadata gives a host the address of EC2's metadata service on its own interface, and answers there with a role.
func mockMetadata(t *testing.T, h *lab.Host) {
	const address, roles = "169.254.169.254", "/latest/meta-data/iam/security-credentials/"
	h.AddAddress(t, address)
	h.Serve(t, net.JoinHostPort(address, "80"), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Method == http.MethodPut:
			fmt.Fprint(w, "metadata-token")
		case r.Header.Get("X-Aws-Ec2-Metadata-Token") != "metadata-token":
			w.WriteHeader(http.StatusUnauthorized)
		case r.URL.Path == roles:
			fmt.Fprint(w, "backup")
		default:
			fmt.Fprint(w, `{"Code":"Success","AccessKeyId":"role-key","SecretAccessKey":"s","Token":"role-session","Expiration":"2100-01-01T00:00:00Z"}`)
		}
	}))
}

func TestEtcdBypassesTheProxyAndS3UsesIt(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	var proxied, direct recorder
	storage, a, b := l.Host(t, "s3"), l.Host(t, "a"), l.Host(t, "b")
	l.Hub.Serve(t, l.Hub.Address(3128), mockS3(&proxied))
	storage.Serve(t, storage.Address(9000), mockS3(&direct))
	for _, h := range []*lab.Host{a, b} {
		h.Env = append(h.Env, "HTTPS_PROXY=http://"+l.Hub.Address(3128), "HTTP_PROXY=http://"+l.Hub.Address(3128), "HOME="+h.Dir)
	}
	mockMetadata(t, a)
	a.Postern(t, "config", "check", "--etcd-arg=max-learners=0").Fails(t, "etcd-arg max-learners")
	// Each lists only the other: Postern adds its own address.
	first := a.StartServer(t, with(bare, "--node-ip="+a.IP.String(), "--etcd-arg=peer-cert-allowed-hostname="+b.IP.String(), "--etcd-arg=client-cert-allowed-hostname=backup.example")...)
	second := b.JoinServer(t, first, with(bare, "--etcd-arg=peer-cert-allowed-hostname="+a.IP.String())...)
	lab.Eventually(t, "the second server to join", func() error {
		if seen := proxied.take(); len(seen) > 0 {
			t.Fatalf("the proxy got %q", seen)
		}
		return wantText(fmt.Errorf("%s", second.Log()), etcdReady)
	})
	waitVoters(t, first, "a", "b")

	s3 := []string{"--s3", "--s3-insecure", "--s3-bucket=" + bucket, "--s3-endpoint=" + storage.Address(9000)}
	uploaded := func(to *recorder, parts ...string) {
		t.Helper()
		seen := to.take()
		i := slices.IndexFunc(seen, func(line string) bool { return strings.HasPrefix(line, "PUT "+storage.Address(9000)) })
		if stray := slices.Concat(proxied.take(), direct.take()); i < 0 || len(stray) > 0 {
			t.Fatalf("got %q, and on the other way %q", seen, stray)
		}
		for _, part := range parts {
			if !strings.Contains(seen[i], part) {
				t.Fatalf("no %s in %s", part, seen[i])
			}
		}
	}
	save(t, first, s3...)
	uploaded(&proxied, "Credential=role-key/", "/eu-north-1/s3/", "role-session")
	a.WriteFile(t, ".aws/credentials", "[default]\naws_access_key_id=file-key\naws_secret_access_key=s\n")
	save(t, first, with(s3, "--s3-proxy=none")...)
	uploaded(&direct, "Credential=file-key/")

	// Over TLS the proxy is asked for a tunnel, which it refuses.
	a.Postern(t, with([]string{"etcd-snapshot", "save"}, with(s3, "--s3-insecure=false")...)...).Fails(t, "upload s3://", "is kept at file://")
	if seen := proxied.take(); len(seen) == 0 || !strings.HasPrefix(seen[0], "CONNECT "+storage.Address(9000)) {
		t.Fatalf("the proxy got %q", seen)
	}
	first.WaitLog(t, "An on-demand snapshot failed", "upload s3://")
	must(t, wantText(a.Postern(t, "status").Err(), "upload s3://"))
}
