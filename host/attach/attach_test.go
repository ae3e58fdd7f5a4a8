package attach

import (
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/postern-project/postern/host/attach/internal/handshake"
	"github.com/postern-project/postern/host/config"
)

func FuzzClaimSurvivesTheWire(f *testing.F) {
	f.Add("edge", "10.0.0.0/8:443,8000-8100 [fd00::1]:22 newer=rule")
	f.Add("Edge\n", "")
	f.Fuzz(func(t *testing.T, node, allow string) {
		claim, err := ReadClaim(http.Header{handshake.NodeHeader: {node}, handshake.AllowHeader: {allow}})
		if err != nil {
			return
		}
		if strings.ContainsAny(claim.Node, " \n/") {
			t.Fatalf("took the name %q", claim.Node)
		}
		if header, err := claim.Header(); err == nil {
			if again, err := ReadClaim(header); err != nil || !reflect.DeepEqual(claim, again) {
				t.Fatalf("%v came back as %v, %v", claim, again, err)
			}
		}
	})
}

func TestAnAllowListTooLongToSendIsRefused(t *testing.T) {
	rule, _ := config.ParseAllowRule("10.0.0.0/8")
	if _, err := (Claim{Node: "edge", Allow: slices.Repeat([]config.AllowRule{rule}, 2000)}).Header(); err == nil {
		t.Error("it was taken")
	}
}

func TestKubeconfigsAsPeopleSaveThem(t *testing.T) {
	const good = "current-context: a\ncontexts: [{name: a, context: {cluster: a}}]\nclusters: [{name: a, cluster: {server: \"https://127.0.0.1:1\"}}]\n"
	for text, fault := range map[string]string{
		good: "", "\ufeff" + strings.ReplaceAll(good, "\n", "\r\n"): "",
		"": "no current-context", "token": "cannot use", "current-context: b": "cannot use",
	} {
		cfg := &config.Config{}
		cfg.Kubeconfig = filepath.Join(t.TempDir(), "kubeconfig")
		if err := os.WriteFile(cfg.Kubeconfig, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := RESTConfig(cfg); (err == nil) != (fault == "") || err != nil && !strings.Contains(err.Error(), fault) {
			t.Errorf("%q: have %v, want %q", text, err, fault)
		}
	}
}
