package images

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/images/internal/pull"
	"github.com/postern-project/postern/host/images/internal/registries"
)

const k3sFile = "/etc/rancher/k3s/registries.yaml"

// A Source is one registry endpoint that a node tries for the images of Registry. It holds no credential.
type Source struct {
	Registry string `json:"registry"`
	URL      string `json:"url"`
	// Settings names what applies there, such as a login or a rewrite.
	Settings []string `json:"settings"`
	// At is the file and the line.
	At string `json:"at"`
}

// Check reads private-registry as a start would, and returns its endpoints in the order in which they are tried.
func Check(cfg *config.Config) (sources []Source, warnings []string, _ error) {
	plan, warnings, err := load(cfg)
	if err != nil {
		return nil, nil, err
	}
	for _, registry := range plan.File.Registries() {
		for _, step := range plan.Steps(registry) {
			at := fmt.Sprint(cfg.PrivateRegistry, ":", plan.File.Line(registry))
			sources = append(sources, Source{registry, strings.Replace(step.URL.String(), "%2A", "*", 1), describe(step.Endpoint), at})
		}
	}
	return sources, warnings, nil
}

func describe(e registries.Endpoint) []string {
	settings := []string{}
	add := func(applies bool, text string) {
		if applies {
			settings = append(settings, text)
		}
	}
	add(e.Login != registries.Login{}, "auth")
	if e.TLS != nil {
		add(e.TLS.RootCAs != nil, "ca_file")
		add(e.TLS.Certificates != nil, "cert_file")
		add(e.TLS.InsecureSkipVerify, "insecure_skip_verify")
	}
	for _, r := range e.Rewrites {
		add(true, fmt.Sprintf("rewrite %s to %s", r.Pattern, r.Replacement))
	}
	return settings
}

// load returns a plan with an empty file where Postern runs no containerd.
func load(cfg *config.Config) (plan pull.Plan, warnings []string, _ error) {
	plan = pull.Plan{File: &registries.File{}, NoDefault: cfg.DisableDefaultRegistryEndpoint}
	warn := func(applies bool, format string, args ...any) {
		if applies {
			warnings = append(warnings, fmt.Sprintf(format, args...))
		}
	}
	path := cfg.PrivateRegistry
	if cfg.Attached() || cfg.DisableKubelet || cfg.DisableAgent {
		return plan, nil, nil
	}
	if cfg.ContainerRuntimeEndpoint != "" {
		warn(exists(path) || plan.NoDefault, "private-registry and disable-default-registry-endpoint have no effect with container-runtime-endpoint: set mirrors and logins in that runtime")
		return plan, warnings, nil
	}
	file, err := registries.Read(path)
	switch {
	case errors.Is(err, fs.ErrNotExist) && isLink(path):
		return plan, nil, fmt.Errorf("private-registry: %s is a link to a file that does not exist; mend or remove it", path)
	case errors.Is(err, fs.ErrNotExist):
		warn(cfg.IsSet("private-registry"), "private-registry: %s does not exist, so images come from the registries in their names", path)
		warn(!cfg.IsSet("private-registry") && exists(k3sFile), "%s is not read; copy it to %s, or name it in private-registry", k3sFile, path)
	case err != nil:
		return plan, nil, fmt.Errorf("private-registry: %w", err)
	default:
		plan.File, warnings = file, file.Warnings
		warn(len(file.Registries()) == 0, "private-registry: %s lists no registry, so images come from those in their names", path)
	}
	const noMirrors = `%s has no effect on this node until %s lists a registry, or "*", under mirrors`
	warn(plan.NoDefault && !plan.File.HasMirrors(), noMirrors, "disable-default-registry-endpoint", path)
	// The key is for all nodes, so a server needs no file of its own. postern status says on each node whether it shares.
	warn(cfg.EmbeddedRegistry && exists(path) && !plan.File.HasMirrors(), noMirrors, "embedded-registry", path)
	return plan, warnings, nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func isLink(path string) bool {
	_, err := os.Readlink(path)
	return err == nil
}
