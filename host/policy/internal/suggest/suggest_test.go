package suggest

import (
	"encoding/json"
	"net/netip"
	"testing"

	"github.com/postern-project/postern/sdk"
)

func TestRules(t *testing.T) {
	ip := netip.MustParseAddr("192.0.2.7")
	pod := func(hash string, port uint16) *sdk.Request {
		labels := sdk.NewLabels(map[string]string{"app": "hook", "pod-template-hash": hash})
		return &sdk.Request{Host: "10.43.0.9", IP: ip, Port: port, Kind: sdk.KindPod, Pod: sdk.Pod{Namespace: "shop", Name: hash, Labels: labels}}
	}
	service := sdk.Service{Namespace: "shop", Name: "hook"}
	for want, requests := range map[string][]*sdk.Request{
		`[]`: {
			{Host: "edge", IP: ip, Port: 10250, Kind: sdk.KindKubelet},
			{Host: "10.43.0.9", IP: ip, Port: 443, Kind: sdk.KindService, Service: service, Mode: sdk.ModePod},
			{Host: "192.0.2.7", IP: ip, Port: 443, InClusterCIDR: true},
			{Host: "*.example.com", Port: 443},
		},
		`[{"namespaces":["shop"],"labels":{"app":"hook"},"ports":[443,8443]}]`: {pod("a", 8443), pod("b", 443), pod("b", 8443)},
		`[{"hosts":["a_b.example.com"],"ports":[443]}]`:                        {{Host: "a_b.example.com.", Port: 443}, {Host: "a_b.example.com", IP: ip, Port: 443}},
		`[{"namespaces":["shop"],"ports":[443]}]`:                              {{Host: "10.43.0.9", IP: ip, Port: 443, Kind: sdk.KindService, Service: service, Mode: sdk.ModeDisabled}},
		`[{"networks":["192.0.2.7"],"ports":[10250]}]`:                         {{Host: "10.43.0.9", IP: ip, Port: 10250, Kind: sdk.KindKubelet, Service: service}},
	} {
		if got, _ := json.Marshal(Rules(requests)); string(got) != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
