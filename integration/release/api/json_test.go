package api

import (
	"cmp"
	"encoding/json"
	"go/ast"
	"go/types"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"golang.org/x/tools/go/packages"
	"golang.org/x/tools/go/types/typeutil"
)

const jsonBaseline = "testdata/json-fields.json"

// An output is one type that cmd/postern prints as JSON.
type output struct {
	Type   string   `json:"type"`
	Fields []string `json:"fields"` // such as ".checks[].name string"
}

// printers gives, for each function that prints JSON, the place of the value among its arguments.
var printers = map[string]int{"printJSON": 1, "Marshal": 0}

// Types show every field, where a run shows only those that are set.
func TestJSONOutputKeepsItsReleasedFields(t *testing.T) {
	current := outputs(load(t, packages.NeedSyntax|packages.NeedTypesInfo, "./cmd/postern")[0])
	if *record {
		text, err := json.MarshalIndent(current, "", "  ")
		must(t, err, os.WriteFile(jsonBaseline, append(text, '\n'), 0o644))
	}
	var released []output
	text, err := os.ReadFile(jsonBaseline)
	must(t, err, json.Unmarshal(text, &released))
	for _, old := range released {
		// A type may be renamed or replaced, so the output that lacks the least is taken for the same one.
		missing := old.Fields
		for _, now := range current {
			if lacks := slices.DeleteFunc(slices.Clone(old.Fields), func(f string) bool { return slices.Contains(now.Fields, f) }); len(lacks) < len(missing) {
				missing = lacks
			}
		}
		if len(missing) > 0 {
			t.Errorf("the -o json that the release printed from %s has lost %q", old.Type, missing)
		}
	}
}

func outputs(p *packages.Package) (all []output) {
	for _, file := range p.Syntax {
		for node := range ast.Preorder(file) {
			call, ok := node.(*ast.CallExpr)
			if !ok || typeutil.StaticCallee(p.TypesInfo, call) == nil {
				continue
			}
			if place, prints := printers[typeutil.StaticCallee(p.TypesInfo, call).Name()]; prints {
				for _, t := range instances(p.TypesInfo, p.TypesInfo.TypeOf(call.Args[place])) {
					if fields := jsonFields("", t, nil); len(fields) > 1 {
						all = append(all, output{types.TypeString(t, (*types.Package).Name), fields})
					}
				}
			}
		}
	}
	slices.SortFunc(all, func(a, b output) int { return strings.Compare(a.Type, b.Type) })
	return slices.CompactFunc(all, func(a, b output) bool { return a.Type == b.Type })
}

// instances follows a type parameter through generic helpers, to the types that they are called with.
func instances(info *types.Info, t types.Type) (all []types.Type) {
	switch t := t.(type) {
	case *types.Slice:
		for _, element := range instances(info, t.Elem()) {
			all = append(all, types.NewSlice(element))
		}
	case *types.TypeParam:
		for name, instance := range info.Instances {
			if f, ok := info.Uses[name].(*types.Func); ok && slices.Contains(slices.Collect(f.Signature().TypeParams().TypeParams()), t) {
				all = append(all, instances(info, instance.TypeArgs.At(t.Index()))...)
			}
		}
	default:
		all = append(all, t)
	}
	return all
}

// jsonFields lists the path and the kind of each value that encoding/json writes for a type.
func jsonFields(path string, t types.Type, enclosing []types.Type) (fields []string) {
	methods := types.NewMethodSet(types.NewPointer(t))
	switch {
	case methods.Lookup(nil, "MarshalText") != nil:
		return []string{path + " string"}
	case methods.Lookup(nil, "MarshalJSON") != nil, slices.Contains(enclosing, t):
		return []string{path + " value"}
	}
	enclosing = append(enclosing, t)
	switch t := t.Underlying().(type) {
	case *types.Pointer:
		return jsonFields(path, t.Elem(), enclosing)
	case *types.Slice:
		return jsonFields(path+"[]", t.Elem(), enclosing)
	case *types.Map:
		return jsonFields(path+".*", t.Elem(), enclosing)
	case *types.Struct:
		for i := range t.NumFields() {
			field := t.Field(i)
			switch name, _, _ := strings.Cut(reflect.StructTag(t.Tag(i)).Get("json"), ","); {
			case field.Embedded() && name == "":
				fields = append(fields, jsonFields(path, field.Type(), enclosing)...)
			case field.Exported() && name != "-":
				fields = append(fields, jsonFields(path+"."+cmp.Or(name, field.Name()), field.Type(), enclosing)...)
			}
		}
		return fields
	case *types.Basic:
		if t.Info()&types.IsNumeric != 0 {
			return []string{path + " number"}
		}
		return []string{path + " " + t.Name()}
	}
	return []string{path + " value"}
}
