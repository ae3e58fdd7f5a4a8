// This policy is compiled with the release's SDK. It denies a request unless each fact arrives as cases.yaml gives it.
package main

import (
	"errors"
	"net/netip"
	"time"

	"github.com/postern-project/postern/sdk"
)

var want = sdk.Request{
	Host: "web.shop.svc", AskedPort: 443, IP: netip.MustParseAddr("10.42.1.7"), Port: 8443, Kind: sdk.KindPod, InClusterCIDR: true,
	CIDRNode:     sdk.Node{Name: "owner", Labels: sdk.NewLabels(map[string]string{"a": "1"}), Connected: true},
	Node:         sdk.Node{Name: "edge", Labels: sdk.NewLabels(map[string]string{"b": "2", "c": ""}), TakesPodTraffic: true, Local: true},
	Pod:          sdk.Pod{Namespace: "shop", Name: "web-0", Labels: sdk.NewLabels(map[string]string{"d": "4"}), ServiceAccount: "till", HostNetwork: true},
	Service:      sdk.Service{Namespace: "front", Name: "web", Labels: sdk.NewLabels(map[string]string{"e": "5"}), PortName: "https"},
	ServerIsNode: true, Mode: sdk.ModeCluster,
}

func decide(r *sdk.Request) sdk.Decision {
	switch r.Port {
	case 1:
		return sdk.Pass()
	case 2:
		return sdk.Direct(r.Kind.String() + " " + r.IP.String())
	case 3:
		return sdk.Deny("denied")
	case 4:
		return sdk.Unavailable("not yet")
	case 5:
		return sdk.Tunnel("edge", "by name").OrDirect()
	case 6:
		return sdk.TunnelAny("site=a", "by label")
	}
	sdk.Log(sdk.LevelDebug, "comparing the facts")
	want.Time = r.Time
	if *r != want || !r.Time.Equal(time.Date(2030, time.January, 31, 9, 0, 0, 0, time.UTC)) {
		return sdk.Deny("a fact has changed")
	}
	return sdk.Direct("every fact arrived")
}

func init() {
	sdk.RegisterFactory(func(settings []byte) (sdk.Policy, error) {
		if string(settings) != `{"a":[1,true],"b":"text"}` {
			return nil, errors.New("got " + string(settings))
		}
		return decide, nil
	})
}

func main() {}
