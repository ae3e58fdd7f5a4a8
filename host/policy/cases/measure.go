package cases

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/postern-project/postern/sdk"
)

// Typical returns a request for a pod with ten labels, behind a Service.
func Typical() *sdk.Request {
	node := sdk.Node{Name: "edge-1", Connected: true, TakesPodTraffic: true, Labels: sdk.NewLabels(map[string]string{
		"kubernetes.io/arch": "amd64", "kubernetes.io/os": "linux", "kubernetes.io/hostname": "edge-1",
		"egress.k3s.io/cluster": "true", "topology.kubernetes.io/zone": "zone-a",
	})}
	labels := map[string]string{"app.kubernetes.io/name": "webhook", "pod-template-hash": "7d9f8c6b5d"}
	for i := len(labels); i < 10; i++ {
		labels[fmt.Sprintf("example.com/label-%d", i)] = "an-ordinary-value"
	}
	return &sdk.Request{
		Host: "10.43.12.34", AskedPort: 443, IP: netip.MustParseAddr("10.42.1.7"), Port: 8443,
		Kind: sdk.KindPod, InClusterCIDR: true, Node: node, CIDRNode: node,
		Pod:     sdk.Pod{Namespace: "default", Name: "webhook-7d9f8c6b5d-x2x9z", ServiceAccount: "webhook", Labels: sdk.NewLabels(labels)},
		Service: sdk.Service{Namespace: "default", Name: "webhook", PortName: "https"},
		Mode:    sdk.ModePod, Time: time.Now(),
	}
}

// Timing is how long calls took, in microseconds.
type Timing struct {
	Calls int     `json:"calls"`
	Mean  float64 `json:"meanMicroseconds"`
	P99   float64 `json:"p99Microseconds"`
}

// Measure times call over and over for about the duration, or up to its first error.
func Measure(duration time.Duration, call func() error) (Timing, error) {
	var took []time.Duration
	var total time.Duration
	for total <= duration {
		start := time.Now()
		if err := call(); err != nil {
			return Timing{}, err
		}
		took = append(took, time.Since(start))
		total += took[len(took)-1]
	}
	slices.Sort(took)
	micros := func(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
	return Timing{len(took), micros(total) / float64(len(took)), micros(took[len(took)*99/100])}, nil
}
