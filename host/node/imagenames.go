//go:build linux

package node

import (
	"strings"

	"github.com/postern-project/postern/host/config"
)

// splitImage returns the registry in an image's name, if it has one, and the rest.
func splitImage(image string) (registry, rest string) {
	if first, rest, found := strings.Cut(image, "/"); found && (strings.ContainsAny(first, ".:") || first == "localhost") {
		return first, rest
	}
	return "", image
}

// underRegistry puts system-default-registry, if it is set, in the place of the image's own.
func underRegistry(registry, image string) string {
	if registry == "" || strings.HasPrefix(image, registry+"/") {
		return image
	}
	_, rest := splitImage(image)
	return registry + "/" + rest
}

// pauseImage leaves alone a registry that the operator named in pause-image.
func pauseImage(cfg *config.Config, systemDefault string) string {
	if registry, _ := splitImage(cfg.PauseImage); registry != "" && cfg.IsSet("pause-image") {
		return cfg.PauseImage
	}
	return underRegistry(systemDefault, cfg.PauseImage)
}
