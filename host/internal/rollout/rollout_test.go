package rollout

import (
	"strings"
	"testing"

	"github.com/postern-project/postern/host/mirror"
)

func TestEachServerThatHoldsAChangeUpIsNamedWithItsCause(t *testing.T) {
	members := []Member{{"done", true}, {"dead", false}, {"released", true}, {"older", true}, {"stuck", true}, {"slow", true}}
	reports := map[string]mirror.Entry[report]{
		"done":  {Value: report{Revocation: {Revision: 7}}},
		"dead":  {Value: report{Revocation: {Revision: 7}}},
		"older": {Value: report{LimitedTokens: {}}},
		"stuck": {Value: report{Revocation: {Problem: "disk full"}}},
		"slow":  {Value: report{Revocation: {Revision: 6}}},
	}
	reached := func(p progress) bool { return p.Revision >= 7 }
	lines := strings.Split(judge(members, reports, Revocation, reached).Error(), "\n")
	wants := []string{"dead is down", "released is too old", "older is too old", "stuck: disk full", "slow has not applied"}
	if len(lines) != len(wants) {
		t.Fatalf("got %q", lines)
	}
	for i, want := range wants {
		if !strings.HasPrefix(lines[i], "server "+want) {
			t.Errorf("got %q, want %q", lines[i], want)
		}
	}
	if err := judge(members[:1], reports, Revocation, reached); err != nil {
		t.Error(err)
	}
}
