package pull

import (
	"fmt"

	"github.com/postern-project/postern/host/images/internal/registries"
	"github.com/postern-project/postern/host/images/internal/share"
)

// A Plan says in which order the sources of an image are tried.
type Plan struct {
	File *registries.File
	// NoDefault is disable-default-registry-endpoint, and Shared is embedded-registry.
	NoDefault, Shared bool
}

// A Step is one source.
type Step struct {
	// Way is set for other nodes, and Endpoint for a registry.
	Way share.Way
	registries.Endpoint
	// Mirror is false for the registry in the image's name.
	Mirror bool

	name string
}

// Steps puts neighbours first, but they are never asked what a tag means: any stolen node could answer.
// Other sites come last, since their uplinks are worth more than a registry's.
func (p Plan) Steps(registry string) (steps []Step) {
	mirrors, listed := p.File.Mirrors(registry)
	if listed && p.Shared {
		steps = append(steps, Step{name: "neighbours", Way: share.Direct})
	}
	for i, endpoint := range mirrors {
		steps = append(steps, Step{name: fmt.Sprint("mirror-", i+1), Endpoint: endpoint, Mirror: true})
	}
	if !p.withoutDefault(registry) {
		steps = append(steps, Step{name: "registry", Endpoint: p.File.Default(registry)})
	}
	if listed && p.Shared {
		steps = append(steps, Step{name: "nodes", Way: share.Relay})
	}
	return steps
}

func (p Plan) withoutDefault(registry string) bool {
	_, listed := p.File.Mirrors(registry)
	return listed && p.NoDefault
}

func (s Step) resolvesTags() bool { return s.Way != share.Direct }
