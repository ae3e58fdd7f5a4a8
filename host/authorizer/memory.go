package authorizer

import (
	"bytes"
	"context"
	"encoding/json"
	"maps"
	"net/netip"
	"os"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/background"
)

// memorizeEvery spares the disk of a node whose pods change all the time.
const memorizeEvery = time.Second

// memory is what the API server last said of this node.
type memory struct {
	Node        string                      `json:"node"`
	KubeletPort uint16                      `json:"kubeletPort"`
	IPs         []netip.Addr                `json:"ips"`
	Names       []string                    `json:"names"`
	PodCIDRs    []netip.Prefix              `json:"podCIDRs"`
	Pods        map[types.UID]rememberedPod `json:"pods"`
}

type rememberedPod struct {
	IPs       []netip.Addr `json:"ips,omitempty"`
	HostPorts []uint16     `json:"hostPorts,omitempty"`
}

// recall does nothing with a file that is missing, damaged or another node's: the API server will tell.
func (a *Authorizer) recall() {
	var m memory
	if text, err := os.ReadFile(a.Memory); err != nil || json.Unmarshal(text, &m) != nil || m.Node != a.Node.Name {
		return
	}
	a.change(func(r *rules) {
		r.kubeletPort, r.nodeIPs, r.nodeNames, r.podCIDRs = m.KubeletPort, m.IPs, m.Names, m.PodCIDRs
		for uid, p := range m.Pods {
			r.pods[uid] = &pod{ips: p.IPs, hostPorts: p.HostPorts, recalled: true}
		}
	})
	a.informed()
}

func (a *Authorizer) forgetRecalled() {
	a.change(func(r *rules) { maps.DeleteFunc(r.pods, func(_ types.UID, p *pod) bool { return p.recalled }) })
}

// memorize keeps Memory up to date until ctx ends, and writes it a last time then.
func (a *Authorizer) memorize(ctx context.Context) {
	var written []byte
	for last := a.Memory == ""; !last; {
		last = ctx.Err() != nil
		text, changed := a.describe()
		if !bytes.Equal(text, written) {
			if err := atomicfile.Write(a.Memory, text, 0o600); err != nil {
				a.Log.Warn("Cannot record this node's pods; after a restart they are refused until the API server answers", "error", err)
			}
			written = text
		}
		select {
		case <-changed:
			background.Pause(ctx, memorizeEvery)
		case <-ctx.Done():
		}
	}
}

func (a *Authorizer) describe() (text []byte, changed <-chan struct{}) {
	a.mu.RLock()
	defer a.mu.RUnlock()
	r := &a.rules
	m := memory{a.Node.Name, r.kubeletPort, r.nodeIPs, r.nodeNames, r.podCIDRs, map[types.UID]rememberedPod{}}
	for uid, p := range r.pods {
		m.Pods[uid] = rememberedPod{p.ips, p.hostPorts}
	}
	text, _ = json.Marshal(m) // the type cannot fail
	return text, a.changed
}
