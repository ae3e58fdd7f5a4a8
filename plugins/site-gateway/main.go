// Command site-gateway reaches the networks of a site through any node that stands there.
package main

import (
	"cmp"
	"errors"
	"strconv"
	"strings"

	"github.com/postern-project/postern/sdk"
	"github.com/postern-project/postern/sdk/settings"
)

// siteLabel has a prefix that a kubelet cannot set, so no node can make itself a gateway.
const siteLabel = "node-restriction.kubernetes.io/site"

// Settings lists the sites. The first that matches is used.
type Settings struct {
	Sites []Site `json:"sites"`
}

// Site is a place whose nodes can dial what the server cannot.
type Site struct {
	Name     string            `json:"name"`
	Networks settings.Networks `json:"networks"`
	// Hosts are resolved by the site's node.
	Hosts settings.Domains `json:"hosts"`
	// Selector chooses the gateways. The default is siteLabel=Name.
	Selector string `json:"selector"`
	// Fallback has the server dial for itself when no gateway can be used.
	Fallback bool `json:"fallback"`
}

func init() { settings.Register(newPolicy) }

func newPolicy(s Settings) (sdk.Policy, error) {
	routes := make([]sdk.Decision, len(s.Sites))
	for i, site := range s.Sites {
		if !isLabelValue(site.Name) {
			return nil, errors.New("site " + strconv.Itoa(i+1) + " needs a name that can be a label's value, such as lab")
		}
		if len(site.Networks)+len(site.Hosts) == 0 {
			return nil, errors.New("site " + site.Name + " needs networks or hosts")
		}
		routes[i] = sdk.TunnelAny(cmp.Or(site.Selector, siteLabel+"="+site.Name), "in site "+site.Name)
		routes[i].Fallback = site.Fallback
	}
	return func(r *sdk.Request) sdk.Decision {
		// The site's own nodes and pods keep their own routes.
		if r.Kind != sdk.KindOther || r.InClusterCIDR {
			return sdk.Pass()
		}
		for i, site := range s.Sites {
			if site.Networks.Contains(r.IP) || site.Hosts.Contains(r.Host) {
				return routes[i]
			}
		}
		return sdk.Pass()
	}, nil
}

func isLabelValue(s string) bool {
	const inner = "-_."
	return s != "" && len(s) <= 63 && s == strings.Trim(s, inner) &&
		strings.Trim(strings.ToLower(s), "abcdefghijklmnopqrstuvwxyz0123456789"+inner) == ""
}

func main() {}
