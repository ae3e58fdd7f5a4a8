package roster

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/postern-project/postern/host/join"
)

func TestEndpointsAreGroupedByPortAndFitTheService(t *testing.T) {
	var servers []join.Server
	for _, address := range []string{"192.0.2.3:7443", "192.0.2.2:6443", "192.0.2.1:6443", "192.0.2.1:6443", "127.0.0.1:6443", "[2001:db8::1]:6443"} {
		servers = append(servers, join.Server{API: netip.MustParseAddrPort(address)})
	}
	for ipv4, want := range map[bool]string{
		true:  "kubernetes IPv4 6443 [192.0.2.1] [192.0.2.2];kubernetes-7443 IPv4 7443 [192.0.2.3];",
		false: "kubernetes IPv6 6443 [2001:db8::1];",
	} {
		slices, subsets := endpointsOf(servers, ipv4)
		got := ""
		for _, slice := range slices {
			got += fmt.Sprintf("%s %s %d", slice.Name, slice.AddressType, *slice.Ports[0].Port)
			for _, endpoint := range slice.Endpoints {
				got += fmt.Sprint(" ", endpoint.Addresses)
			}
			got += ";"
		}
		if got != want || len(subsets) != len(slices) {
			t.Errorf("got %s and %d subsets, want %s", got, len(subsets), want)
		}
	}
}
