package pull

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/images/internal/registries"
)

// WriteHosts fills dir for containerd's config_path. It links the operator's folders for other
// registries into it, since containerd 2.1 and later read a single directory.
func (p *Proxy) WriteHosts(dir, operators string) error {
	if err := errors.Join(os.RemoveAll(dir), os.MkdirAll(dir, 0o700)); err != nil {
		return err
	}
	var ours []string
	for _, registry := range p.File.Registries() {
		folder := registry
		if registry == registries.Any {
			folder = "_default"
		}
		if err := atomicfile.Write(filepath.Join(dir, folder, "hosts.toml"), p.hostsFile(registry), 0o600); err != nil {
			return err
		}
		ours = append(ours, folder)
		// containerd prefers this other spelling of a port.
		if at := strings.LastIndex(folder, ":"); at > 0 {
			ours = append(ours, folder[:at]+"_"+folder[at+1:]+"_")
		}
	}
	theirs, err := os.ReadDir(operators)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, entry := range theirs {
		path := filepath.Join(operators, entry.Name())
		if slices.Contains(ours, entry.Name()) {
			p.Log.Warn("A folder of containerd's is not used, since private-registry lists the same registry", "folder", path)
		} else if err := os.Symlink(path, filepath.Join(dir, entry.Name())); err != nil {
			return err
		}
	}
	return nil
}

// hostsFile names a server, or containerd would end with the registry itself.
// It always has a table of hosts, without which containerd 1.6 ignores the file.
func (p *Proxy) hostsFile(registry string) []byte {
	text := fmt.Appendf(nil, "# Written by postern at each start, from private-registry.\nserver = \"%s/end\"\n", p.url())
	steps := p.Steps(registry)
	if len(steps) == 0 {
		steps = []Step{{name: "none"}}
	}
	for _, step := range steps {
		capabilities := `"pull"`
		if step.resolvesTags() {
			capabilities += `, "resolve"`
		}
		text = fmt.Appendf(text, "\n[host.\"%s/%s\"]\ncapabilities = [%s]\n[host.\"%[1]s/%[2]s\".header]\n%[4]s = %[5]q\n", p.url(), step.name, capabilities, secretHeader, p.secret)
	}
	return text
}
