package app

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"regexp"
	"strings"
	"testing"
)

const hostImport = "github.com/postern-project/postern/host/"

var listedPackage = regexp.MustCompile("(?m)^\\| `([a-z/]+)` \\|")

type layer struct {
	name string
	rank int
}

// readLayers returns the layer of each package that host/README.md lists.
func readLayers(t *testing.T) map[string]layer {
	t.Helper()
	page, err := os.ReadFile("../README.md")
	if err != nil {
		t.Fatal(err)
	}
	layers := map[string]layer{}
	for rank, section := range strings.Split(string(page), "\n### ")[1:] {
		name, _, _ := strings.Cut(section, "\n")
		for _, row := range listedPackage.FindAllStringSubmatch(section, -1) {
			layers[row[1]] = layer{name, rank}
		}
	}
	return layers
}

func owner(pkg string) string {
	before, _, _ := strings.Cut(pkg, "/internal/")
	return before
}

func TestEveryPackageIsInALayerAndNoImportPointsUp(t *testing.T) {
	layers, found := readLayers(t), map[string]bool{}
	err := fs.WalkDir(os.DirFS(".."), ".", func(file string, _ fs.DirEntry, err error) error {
		if err != nil || path.Ext(file) != ".go" || strings.HasSuffix(file, "_test.go") || strings.Contains(file, "/testdata/") {
			return err
		}
		pkg := owner(path.Dir(file))
		from, listed := layers[pkg]
		if !listed && !found[pkg] {
			t.Errorf("host/README.md does not list %s", pkg)
		}
		found[pkg] = true
		source, err := parser.ParseFile(token.NewFileSet(), "../"+file, nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		for _, spec := range source.Imports {
			imported, ours := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), hostImport)
			if to := layers[owner(imported)]; listed && ours && to.rank > from.rank {
				t.Errorf("%s (%s) imports %s, which is in the higher layer %s", file, from.name, imported, to.name)
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	for pkg := range layers {
		if !found[pkg] {
			t.Errorf("host/README.md lists %s, which does not exist", pkg)
		}
	}
}
