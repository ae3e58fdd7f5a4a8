package policy

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/policy/internal/artifact"
	"github.com/postern-project/postern/host/policy/sandbox"
)

// Artifact is a module, in Binary, with its signatures.
type Artifact = artifact.Artifact

// Fetch reads a module from a file, with the signatures beside it, or from an
// oci:// reference. It checks the module's form, and returns the name that it would have.
func Fetch(ctx context.Context, fileOrReference string) (a Artifact, name string, err error) {
	if strings.Contains(fileOrReference, "://") {
		source, err := config.ParsePolicySource(fileOrReference)
		if err != nil {
			return a, "", err
		}
		name = source.Name()
		if a, err = artifact.Pull(ctx, source); err != nil {
			return a, "", fmt.Errorf("policy %s: %w", name, err)
		}
	} else {
		a.From = filepath.Base(fileOrReference)
		name = strings.TrimSuffix(a.From, extension)
		a.Binary, err = ReadFile(fileOrReference)
		a.ReadSignatures(fileOrReference)
	}
	if err == nil {
		_, err = sandbox.Describe(a.Binary)
	}
	if err != nil {
		return a, "", fmt.Errorf("%s: %w", fileOrReference, err)
	}
	return a, name, nil
}

// Push uploads a module to a registry, and returns its reference by digest.
func Push(ctx context.Context, binary []byte, to config.PolicySource) (config.PolicySource, error) {
	return artifact.Push(ctx, binary, to)
}
