package share

import (
	"cmp"
	"context"
	"strings"
	"time"

	imagesapi "github.com/containerd/containerd/api/services/images/v1"
	"github.com/opencontainers/go-digest"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/postern-project/postern/host/background"
)

// listEvery is how late other sites learn of a new image. Neighbours follow its download as it happens.
const listEvery = 5 * time.Second

// Watch publishes containerd's images of the registries that shared accepts, until ctx ends.
func (h *Holder) Watch(ctx context.Context, containerd grpc.ClientConnInterface, shared func(registry string) bool) {
	api := imagesapi.NewImagesClient(containerd)
	ctx = metadata.AppendToOutgoingContext(ctx, "containerd-namespace", "k8s.io")
	var router string
	for ok := true; ok; ok = background.Pause(ctx, listEvery) {
		list, err := api.List(ctx, &imagesapi.ListImagesRequest{}, grpc.WaitForReady(true))
		if err != nil {
			h.log.Debug("Cannot list the images to share", "error", err)
			continue
		}
		var images []Image
		for _, image := range list.GetImages() {
			if registry, _, named := strings.Cut(image.GetName(), "/"); named && shared(registry) {
				images = append(images, Image{image.GetName(), digest.Digest(image.GetTarget().GetDigest())})
			}
		}
		// The kernel forgets a gateway that has not been used for a while.
		router = cmp.Or(gatewayHardware(), router)
		h.Publish(images, router)
	}
}
