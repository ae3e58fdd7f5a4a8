package images

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/postern-project/postern/host/config"
)

func TestCheck(t *testing.T) {
	dir := t.TempDir()
	for name, text := range map[string]string{
		"good":  "mirrors:\n  docker.io: {endpoint: [a.example]}\nconfigs:\n  a.example: {auth: {username: u, password: p}}",
		"bad":   "\nmirror:",
		"empty": "",
	} {
		if err := os.WriteFile(dir+"/"+name, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if err := os.Symlink("nowhere", dir+"/link"); err != nil {
		t.Fatal(err)
	}
	for args, want := range map[string]string{
		"good": "{docker.io https://a.example/v2 [auth] " + dir + "/good:2} {docker.io https://registry-1.docker.io/v2 [] ",
		"good --disable-default-registry-endpoint": "[auth] " + dir + "/good:2}] [] <nil>",
		"bad":                                 "private-registry: " + dir + "/bad:2: unknown key",
		"bad --disable-agent":                 "[] [] <nil>",
		"bad --container-runtime-endpoint=/a": "no effect with container-runtime-endpoint",
		"empty":                               "lists no registry, so images come from",
		"link":                                "is a link to a file that does not exist",
		"absent":                              "does not exist, so images come from the registries in their names] <nil>",
		"absent --embedded-registry":          "in their names] <nil>",
		"empty --embedded-registry":           "embedded-registry has no effect on this node until",
	} {
		cfg, err := config.Parse(config.RoleServer, strings.Fields("--data-dir="+dir+" --node-name=a --private-registry="+dir+"/"+args)...)
		if err != nil {
			t.Fatal(err)
		}
		if got := fmt.Sprintln(Check(cfg)); !strings.Contains(got, want) {
			t.Errorf("%s: got %s", args, got)
		}
	}
}

func TestPullsTakeContainerdsWebProxy(t *testing.T) {
	t.Setenv("HTTPS_PROXY", "http://all.example")
	t.Setenv("HTTP_PROXY", "http://plain.example")
	got := webProxy([]string{"NO_PROXY=.svc", "HTTPS_PROXY=http://own.example"})
	if got.HTTPSProxy != "http://own.example" || got.HTTPProxy != "http://plain.example" || got.NoProxy != ".svc" {
		t.Errorf("got %+v", got)
	}
}
