package settings_test

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/postern-project/postern/sdk/settings"
)

type everything struct {
	Networks settings.Networks `json:"networks"`
	Ports    settings.Ports    `json:"ports"`
	Hosts    settings.Domains  `json:"hosts"`
	Names    []string          `json:"names"`
	Strict   bool              `json:"strict"`
}

const valid = `{"networks":["10.0.0.0/8","2001:db8::7"],"ports":"8000 - 8100","hosts":["A.example.","*.lab.example"]}`

var refusals = map[string]string{
	`{"networks":"10.0.0.1/8"}`:          "did you mean 10.0.0.0/8?",
	`{"networks":"::ffff:10.0.0.0/104"}`: "write it as IPv4",
	`{"networks":[7]}`:                   `"7" is not an address`,
	`{"networks":[null]}`:                "is not an address",
	`{"ports":[0]}`:                      "is not a port",
	`{"ports":"9-8"}`:                    "is not a port",
	`{"ports":65536}`:                    "is not a port",
	`{"hosts":"*"}`:                      "is not a name",
	`{"hosts":"https://a.example"}`:      "is not a name",
	`{"names":"a"}`:                      "names: expected a list, found string",
	`{"strict":"yes"}`:                   "strict: expected true or false",
	`{"port":1}`:                         `unknown setting "port"`,
}

func TestListsMatchWhatTheyName(t *testing.T) {
	s, err := settings.Decode[everything]([]byte(valid))
	if err != nil {
		t.Fatal(err)
	}
	for ip, want := range map[string]bool{"10.255.0.1": true, "11.0.0.0": false, "2001:db8::7": true, "2001:db8::8": false} {
		if s.Networks.Contains(netip.MustParseAddr(ip)) != want {
			t.Errorf("%s: want %t", ip, want)
		}
	}
	for port, want := range map[uint16]bool{7999: false, 8000: true, 8100: true, 8101: false} {
		if s.Ports.Contains(port) != want {
			t.Errorf("%d: want %t", port, want)
		}
	}
	for host, want := range map[string]bool{"a.EXAMPLE.": true, "b.a.example": false, "x.y.lab.example": true, "lab.example": false, "collab.example": false} {
		if s.Hosts.Contains(host) != want {
			t.Errorf("%s: want %t", host, want)
		}
	}
}

func TestBadSettingsAreExplained(t *testing.T) {
	for text, want := range refusals {
		if _, err := settings.Decode[everything]([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(valid)
	for text := range refusals {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		s, err := settings.Decode[everything]([]byte(text))
		if err != nil {
			return
		}
		for _, network := range s.Networks {
			if !s.Networks.Contains(network.Addr()) {
				t.Errorf("%s does not hold its own address", network)
			}
		}
		for _, ports := range s.Ports {
			if !s.Ports.Contains(ports.First) || ports.First == 0 {
				t.Errorf("%v is accepted", ports)
			}
		}
	})
}
