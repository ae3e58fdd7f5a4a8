// Command prefer-site tries a Service's endpoints in the preferred sites first.
package main

import (
	"cmp"
	"errors"
	"slices"

	"github.com/postern-project/postern/sdk"
	"github.com/postern-project/postern/sdk/settings"
)

// siteLabel has a prefix that a kubelet cannot set, so no node can make itself preferred.
const siteLabel = "node-restriction.kubernetes.io/site"

// Settings lists the sites, the most preferred first.
type Settings struct {
	Sites []string `json:"sites"`
	// Label is the node label that names a site. The default is siteLabel.
	Label string `json:"label"`
}

func init() { settings.Register(newPolicy) }

func newPolicy(s Settings) (sdk.Policy, error) {
	if slices.Contains(s.Sites, "") {
		return nil, errors.New("a site's name is empty")
	}
	label := cmp.Or(s.Label, siteLabel)
	sdk.RegisterRanker(sdk.RankingEndpoints, func(r *sdk.Request) int32 {
		i := slices.Index(s.Sites, r.Node.Labels.Get(label))
		// A site whose link is down would cost each connection half a second.
		if i < 0 || !r.Node.Responsive && !r.Node.Local {
			return 0
		}
		return int32(len(s.Sites) - i)
	})
	return func(*sdk.Request) sdk.Decision { return sdk.Pass() }, nil
}

func main() {}
