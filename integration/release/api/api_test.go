// Package api compares the source with what the release exported and printed. It needs no lab.
package api

import (
	"bytes"
	"compress/gzip"
	"errors"
	"flag"
	"fmt"
	"go/token"
	"go/types"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/go/gcexportdata"
	"golang.org/x/tools/go/packages"
)

const apiBaseline = "testdata/go-api.gz"

var (
	source = flag.String("source", "../../..", "the source tree to read")
	record = flag.Bool("record", false, "rewrite the baselines from the source tree")
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func load(t *testing.T, mode packages.LoadMode, patterns ...string) []*packages.Package {
	t.Helper()
	loaded, err := packages.Load(&packages.Config{
		Mode: packages.NeedName | packages.NeedTypes | mode, Dir: *source,
		Env: append(os.Environ(), "GOOS=linux", "CGO_ENABLED=0"),
	}, patterns...)
	must(t, err)
	if packages.PrintErrors(loaded) > 0 {
		t.Fatal("the source does not compile")
	}
	return loaded
}

func TestExportedGoAPIKeepsWhatWasReleased(t *testing.T) {
	current := map[string]*types.Package{}
	var importable []*types.Package
	for _, p := range load(t, 0, "./sdk/...", "./modules/...", "./host/...") {
		if p.Name != "main" && !slices.Contains(strings.Split(p.PkgPath, "/"), "internal") {
			current[p.PkgPath], importable = p.Types, append(importable, p.Types)
		}
	}
	if *record {
		var packed bytes.Buffer
		w := gzip.NewWriter(&packed)
		must(t, gcexportdata.WriteBundle(w, token.NewFileSet(), importable), w.Close(), os.WriteFile(apiBaseline, packed.Bytes(), 0o644))
	}
	for _, released := range readBaseline(t) {
		now := current[released.Path()]
		if now == nil {
			t.Errorf("%s: the package is gone", released.Path())
			continue
		}
		for _, change := range append(breaks(released, now), changedTags(released, now)...) {
			t.Errorf("%s: %s", released.Path(), change)
		}
	}
}

func readBaseline(t *testing.T) []*types.Package {
	t.Helper()
	packed, err := os.ReadFile(apiBaseline)
	must(t, err)
	r, err := gzip.NewReader(bytes.NewReader(packed))
	must(t, err)
	released, err := gcexportdata.ReadBundle(r, token.NewFileSet(), map[string]*types.Package{})
	must(t, err)
	if len(released) == 0 {
		t.Fatal("the baseline holds no package")
	}
	return released
}

func breaks(released, now *types.Package) (messages []string) {
	for _, change := range apidiff.Changes(released, now).Changes {
		if !change.Compatible {
			messages = append(messages, change.Message)
		}
	}
	return messages
}

// changedTags finds exported fields whose name in JSON or in a config file has changed.
func changedTags(released, now *types.Package) (messages []string) {
	for _, name := range released.Scope().Names() {
		after := fieldNames(now.Scope().Lookup(name))
		for field, names := range fieldNames(released.Scope().Lookup(name)) {
			if got, ok := after[field]; ok && got != names {
				messages = append(messages, fmt.Sprintf("%s.%s: its tags changed from %+v to %+v", name, field, names, got))
			}
		}
	}
	return messages
}

type tagNames struct{ JSON, Key string }

func fieldNames(object types.Object) map[string]tagNames {
	if _, isType := object.(*types.TypeName); !isType || !object.Exported() {
		return nil
	}
	s, ok := object.Type().Underlying().(*types.Struct)
	if !ok {
		return nil
	}
	names := map[string]tagNames{}
	for i := range s.NumFields() {
		if tag := reflect.StructTag(s.Tag(i)); s.Field(i).Exported() && tag != "" {
			name, _, _ := strings.Cut(tag.Get("json"), ",")
			names[s.Field(i).Name()] = tagNames{name, tag.Get("key")}
		}
	}
	return names
}
