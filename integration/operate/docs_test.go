//go:build linux

package operate

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/integration/lab"
)

// shipped returns the files of the checkout that match, by path.
func shipped(t *testing.T, patterns ...string) map[string]string {
	t.Helper()
	files := map[string]string{}
	for _, pattern := range patterns {
		paths, _ := filepath.Glob(filepath.Join(lab.Checkout(), pattern))
		if len(paths) == 0 {
			t.Fatalf("nothing matches %s", pattern)
		}
		for _, path := range paths {
			text, err := os.ReadFile(path)
			must(t, err)
			files[path] = string(text)
		}
	}
	return files
}

func manual(t *testing.T) map[string]string {
	t.Helper()
	return shipped(t, "*.md", "*/*.md")
}

var (
	yamlBlock    = regexp.MustCompile("(?s)```yaml\n(.*?)```")
	topLevelKey  = regexp.MustCompile(`(?m)^([a-z0-9-]+)\+?:`)
	fencedBlock  = regexp.MustCompile("(?s)```.*?```")
	markdownLink = regexp.MustCompile(`\]\(([^)#:\s]*)(?:#([^)\s]*))?\)`)
	heading      = regexp.MustCompile(`(?m)^#+ (.*)$`)
	notInAnchor  = regexp.MustCompile(`[^\w -]`)
)

func TestEveryShippedConfigLoads(t *testing.T) {
	t.Parallel()
	configs := shipped(t, "configs/*.yaml")
	for path, page := range manual(t) {
		for _, block := range yamlBlock.FindAllStringSubmatch(page, -1) {
			// Manifests and policy cases are YAML too, but start with no key of ours.
			if key := topLevelKey.FindStringSubmatch(block[1]); key != nil && config.NearestKey(key[1]) == key[1] {
				configs[path+":\n"+block[1]] = block[1]
			}
		}
	}
	host := lab.New(t).Host(t, "host")
	for name, text := range configs {
		result := host.RunInput(t, text, lab.Postern.Path(t), "config", "check", "/dev/stdin")
		if result.Code != 0 || strings.Contains(result.Stderr, "is ignored") {
			t.Errorf("%s\n%s", name, result.Stderr)
		}
	}
}

func TestLinksInTheManualLeadSomewhere(t *testing.T) {
	t.Parallel()
	pages := manual(t)
	for path, page := range pages {
		for _, link := range markdownLink.FindAllStringSubmatch(fencedBlock.ReplaceAllString(page, ""), -1) {
			target := path
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(path), link[1])
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s: %v", path, err)
			} else if link[2] != "" && !slices.Contains(anchors(pages[target]), link[2]) {
				t.Errorf("%s: %s has no heading #%s", path, target, link[2])
			}
		}
	}
}

func anchors(page string) []string {
	var all []string
	for _, title := range heading.FindAllStringSubmatch(page, -1) {
		all = append(all, strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(title[1]), ""), " ", "-"))
	}
	return all
}
