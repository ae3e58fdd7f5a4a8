package registries

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"k8s.io/client-go/util/cert"
)

const sample = `mirrors:
  docker.io:
    endpoint:
      - "https://registry.example.com:5000"
      - "http://192.0.2.30:5000/"
    rewrite:
      "^library/(.*)": "hub/${1}_x"
      "^(.*)": "other/$1"
  quay.io:
    endpoint: [registry.example.com:5000/v2/quay, "localhost:5000", "localhost:443", "[::1]:5000"]
  apps.example.net:
  "*":
    endpoint: cache.example.com
configs:
  registry.example.com:5000: &ours
    auth: {username: puller, password: 0123}
    tls:
      ca_file:
  cache.example.com:443:
    <<: *ours
    auth: {auth: dXNlcjpwYTpzcwo=}
  index.docker.io:
    auth: {identity_token: abc}
  localhost:6000:
    tls: {insecure_skip_verify: "True"}
`

func parse(t *testing.T, text string) *File {
	t.Helper()
	f, err := Parse("r.yaml", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return f
}

func TestEachRegistryGetsItsEndpoints(t *testing.T) {
	f := parse(t, sample)
	for registry, want := range map[string][]string{
		"docker.io": {"https://registry.example.com:5000/v2 {puller 0123 }", "http://192.0.2.30:5000/v2 {  }", "https://registry-1.docker.io/v2 {  abc}"},
		"quay.io": {
			"https://registry.example.com:5000/v2/quay {puller 0123 }", "http://localhost:5000/v2 {  }", "https://localhost:443/v2 {  }", "http://[::1]:5000/v2 {  }",
			"https://quay.io/v2 {  }",
		},
		"Apps.example.net": {"https://Apps.example.net/v2 {  }"},
		"localhost:6000":   {"https://cache.example.com/v2 {user pa:ss }", "https://localhost:6000/v2 {  }"},
		"localhost:7000":   {"https://cache.example.com/v2 {user pa:ss }", "http://localhost:7000/v2 {  }"},
	} {
		endpoints, listed := f.Mirrors(registry)
		var got []string
		for _, e := range append(endpoints, f.Default(registry)) {
			got = append(got, fmt.Sprint(e.URL, " ", e.Login))
		}
		if !listed || !slices.Equal(got, want) {
			t.Errorf("%s: got %q, listed %t", registry, got, listed)
		}
	}
	if _, listed := parse(t, "configs: {a.example: }").Mirrors("a.example"); listed {
		t.Error("a login made a registry a mirrored one")
	}
	if got := parse(t, "configs: {registry-1.docker.io: , 'a.example:443': }").Registries(); !slices.Contains(got, "docker.io") || !slices.Contains(got, "a.example") {
		t.Errorf("the logins would not apply to the names in images: %q", got)
	}
}

func TestTheFirstMatchingRewriteApplies(t *testing.T) {
	f := parse(t, sample)
	endpoints, _ := f.Mirrors("docker.io")
	got := []string{endpoints[0].Repository("library/nginx"), endpoints[1].Repository("a/b"), f.Default("docker.io").Repository("a/b")}
	if want := []string{"hub/nginx_x", "other/a/b", "a/b"}; !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
	if got := parse(t, "mirrors:\n  a.example:\n    rewrite: {a: b}").Warnings; len(got) != 1 || !strings.HasPrefix(got[0], "r.yaml:3: rewrite has no effect") {
		t.Errorf("got the warnings %q", got)
	}
}

func TestTLSFilesAreReadBesideTheFile(t *testing.T) {
	dir := t.TempDir()
	chain, key, err := cert.GenerateSelfSignedCertKey("a.example", nil, nil)
	path := filepath.Join(dir, "registries.yaml")
	text := "\ufeffconfigs:\r\n  a.example:\r\n    tls: {ca_file: a.crt, cert_file: a.crt, key_file: a.key}\r\n"
	if err := errors.Join(err, os.WriteFile(dir+"/a.crt", chain, 0o600), os.WriteFile(dir+"/a.key", key, 0o600), os.WriteFile(path, []byte(text), 0o600)); err != nil {
		t.Fatal(err)
	}
	f, err := Read(path)
	if err != nil {
		t.Fatal(err)
	}
	if got := f.Default("a.example").TLS; got.RootCAs == nil || len(got.Certificates) != 1 || got.InsecureSkipVerify {
		t.Errorf("got %+v", got)
	}
	for fields, want := range map[string]string{"ca_file: a.key": "no certificate", "cert_file: a.crt": "set both", "cert_file: a.crt, key_file: a.crt": "no pair"} {
		if _, err := Parse(path, []byte("configs: {a.example: {tls: {"+fields+"}}}")); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v", fields, err)
		}
	}
}

var faults = func() map[string]string {
	const mirror, auth = "mirrors:\n  a.example:\n    ", "configs:\n  a.example:\n    auth:\n      "
	return map[string]string{
		"mirror:\n  a.example:":   "1: unknown key; did you mean mirrors?",
		"- a":                     "1: expected the keys mirrors, configs",
		"mirrors:\n---\nconfigs:": "3: a second document",
		"mirrors:\n  *:\n":        `2: write the star in quotes`,
		"mirrors:\n\ta.example:":  "2: indented with a tab",
		"mirrors:\n  https://u:hunter2@a.example:":     "2: a key under mirrors is a host",
		"mirrors:\n  '*.example':":                     "2: a key under mirrors is a host",
		"mirrors:\n  '..':":                            "2: a key under mirrors is a host",
		"mirrors:\n  a.example:\n  a.example:":         "3: this key is already set on line 2",
		"mirrors:\n  a.example:\n  A.example:":         "3: a.example is listed twice",
		"mirrors:\n  a.example:\n  endpoint:":          "3: endpoint stands where a registry's name belongs",
		mirror + "endpoints: [b]":                      "3: unknown key; did you mean endpoint?",
		mirror + "endpoint:\n    - b\n    - ftp://b":   "5: an endpoint is one URL",
		mirror + "endpoint: b/v2,c":                    "3: an endpoint is one URL",
		mirror + "endpoint:\n    -":                    "4: an endpoint is one URL",
		mirror + "endpoint: [https://u:hunter2@b]":     "3: an endpoint takes no login",
		mirror + "rewrite:\n      '(': x":              "4: error parsing regexp",
		mirror + "rewrite:\n      '(.*)': $1_x":        "4: the pattern has no group $1_x",
		mirror + "rewrite:\n      '(.*)': $2":          "4: the pattern has no group $2",
		mirror + "rewrite:\n      '(.*)': 'a/\\1'":     "4: a replacement takes no backslash",
		auth + "password:hunter2":                      "3: expected the keys username",
		auth + "{username: u, password:hunter2}":       "4: unknown key",
		auth + "username: u\n      password: #hunter2": "3: auth needs both",
		auth + "password: !hunter2 x":                  "4: password takes one piece of text",
		auth + "password: *hunter2":                    "4: put quotes around",
		auth + "auth: u:hunter2":                       "4: auth is the base64",

		"configs:\n  a.example:\n    tls:\n      ca_file: absent.crt":         "4: ca_file: open absent.crt",
		"configs:\n  a.example:\n    tls:\n      insecure_skip_verify: maybe": "4: insecure_skip_verify is true or false",
	}
}()

func TestAFaultNamesItsLineAndNoPassword(t *testing.T) {
	for text, want := range faults {
		_, err := Parse("r.yaml", []byte(text))
		if err == nil || !strings.HasPrefix(err.Error(), "r.yaml:"+want) || strings.Contains(err.Error(), "hunter2") || errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(sample)
	for text := range faults {
		f.Add(text)
	}
	located := regexp.MustCompile(`^r\.yaml:[1-9]\d*: [^\n]+$`)
	f.Fuzz(func(t *testing.T, text string) {
		if strings.Contains(text, "_file") && strings.Contains(text, "/") && text != sample {
			return // it could name any file of this machine
		}
		file, err := Parse("r.yaml", []byte(text))
		if err != nil {
			if !located.MatchString(err.Error()) {
				t.Errorf("the fault is not one line with a place: %q", err)
			}
			return
		}
		for _, registry := range file.Registries() {
			if !filepath.IsLocal(registry) || strings.Contains(registry, "/") {
				t.Errorf("%q is no name for a folder", registry)
			}
			endpoints, _ := file.Mirrors(registry)
			for _, e := range endpoints {
				if e.URL.User != nil || !IsHost(e.URL.Host) || !strings.HasPrefix(e.URL.Scheme, "http") {
					t.Errorf("got the endpoint %s", e.URL)
				}
			}
		}
	})
}
