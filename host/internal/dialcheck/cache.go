package dialcheck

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

// saveEvery spares the disk of a node whose pods change all the time.
const saveEvery = time.Second

// cache is what the API server last said of this node.
type cache struct {
	Node        string                  `json:"node"`
	KubeletPort uint16                  `json:"kubeletPort"`
	IPs         []netip.Addr            `json:"ips"`
	Names       []string                `json:"names"`
	PodCIDRs    []netip.Prefix          `json:"podCIDRs"`
	Pods        map[types.UID]cachedPod `json:"pods"`
}

type cachedPod struct {
	IPs       []netip.Addr `json:"ips,omitempty"`
	HostPorts []uint16     `json:"hostPorts,omitempty"`
}

// loadCache does nothing with a file that is missing, damaged or another node's: the API server will tell.
func (a *Authorizer) loadCache() {
	var m cache
	if text, err := os.ReadFile(a.Memory); err != nil || json.Unmarshal(text, &m) != nil || m.Node != a.Node.Name {
		return
	}
	a.change(func(r *rules) {
		r.kubeletPort, r.nodeIPs, r.nodeNames, r.podCIDRs = m.KubeletPort, m.IPs, m.Names, m.PodCIDRs
		for uid, p := range m.Pods {
			r.pods[uid] = &Pod{ips: p.IPs, hostPorts: p.HostPorts, cached: true}
		}
	})
	a.informed()
}

func (a *Authorizer) dropCachedPods() {
	a.change(func(r *rules) { maps.DeleteFunc(r.pods, func(_ types.UID, p *Pod) bool { return p.cached }) })
}

// keepCache keeps Memory up to date until ctx ends, and writes it a last time then.
func (a *Authorizer) keepCache(ctx context.Context) {
	var written []byte
	for last := a.Memory == ""; !last; {
		last = ctx.Err() != nil
		text, changed := a.encodeCache()
		if !bytes.Equal(text, written) {
			if err := atomicfile.Write(a.Memory, text, 0o600); err != nil {
				a.Log.Warn("Cannot record this node's pods; after a restart they are refused until the API server answers", "error", err)
			}
			written = text
		}
		select {
		case <-changed:
			background.Pause(ctx, saveEvery)
		case <-ctx.Done():
		}
	}
}

func (a *Authorizer) encodeCache() (text []byte, changed <-chan struct{}) {
	a.mu.RLock()
	defer a.mu.RUnlock()
	r := &a.rules
	m := cache{a.Node.Name, r.kubeletPort, r.nodeIPs, r.nodeNames, r.podCIDRs, map[types.UID]cachedPod{}}
	for uid, p := range r.pods {
		m.Pods[uid] = cachedPod{p.ips, p.hostPorts}
	}
	text, _ = json.Marshal(m) // the type cannot fail
	return text, a.changed
}
