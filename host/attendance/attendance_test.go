package attendance

import (
	"strings"
	"testing"
	"time"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/routes"
	"github.com/postern-project/postern/host/tunnel"
)

func TestEveryNodeAndEveryAgentIsAccountedFor(t *testing.T) {
	nodes := []*routes.Node{{Name: "well"}, {Name: "late"}, {Name: "away"}}
	agents := []tunnel.AgentInfo{{Node: "well", Version: "v1.2.3", RTT: 42 * time.Millisecond}, {Node: "late", Late: true}, {Node: "new"}}
	items := Items(nodes, agents, config.ModePod, time.Now())
	for i, want := range []struct {
		name, detail string
		healthy      bool
	}{
		{"away", "not connected", false},
		{"late", "overdue", false},
		{"new", "no Node", true},
		{"well", "version v1.2.3, round trip 42ms", true},
	} {
		if got := items[i]; got.Name != want.name || got.Healthy != want.healthy || got.Gates || !strings.Contains(got.Detail, want.detail) {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
	if away := Items(nodes, agents, config.ModeDisabled, time.Now())[0]; !away.Healthy {
		t.Errorf("in disabled mode: %+v", away)
	}
}
