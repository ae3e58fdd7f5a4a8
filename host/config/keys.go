package config

//go:generate go test -run TestReferenceMatchesTheCode . -update

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/postern-project/postern/host/plaintext"
)

const (
	envPrefix   = "POSTERN_"
	policiesKey = "policies"
)

// key is what the tags of one field of Config declare.
type key struct {
	name, short, help string
	section           string   // the embedded struct that holds the field
	fallback          string   // the default, as a user would type it
	shown             string   // the default in words, when it is computed
	kind              string   // names an entry of checks
	oneOf             []string // nil allows any value
	secret            bool     // the value is never printed
	split             bool     // commas part the values of a list
	forAgent          bool
	typ               reflect.Type
	index             []int
}

var (
	keys      = declaredKeys()
	keyByName = func() map[string]*key {
		byName := make(map[string]*key, len(keys))
		for _, k := range keys {
			byName[k.name] = k
		}
		return byName
	}()
)

func declaredKeys() []*key {
	var all []*key
	root := reflect.TypeFor[Config]()
	for _, field := range reflect.VisibleFields(root) {
		tag := field.Tag.Get
		if tag("key") == "" {
			continue
		}
		section := root.Field(field.Index[0]).Name
		k := &key{
			name: tag("key"), short: tag("short"), help: tag("help"), section: section,
			fallback: tag("default"), shown: tag("shown"), kind: tag("kind"),
			secret:   tag("secret") != "",
			split:    tag("split") != "" || field.Type.Kind() == reflect.Slice && field.Type.Elem().Kind() != reflect.String,
			forAgent: section == "Common" || section == "Node" || tag("role") == "both",
			typ:      field.Type, index: field.Index,
		}
		if tag("oneof") != "" {
			k.oneOf = strings.Split(tag("oneof"), ",")
		}
		all = append(all, k)
	}
	return all
}

func (k *key) field(c *Config) reflect.Value { return reflect.ValueOf(c).Elem().FieldByIndex(k.index) }

func (k *key) isList() bool { return k.typ.Kind() == reflect.Slice }

func (k *key) isBool() bool { return k.typ.Kind() == reflect.Bool }

func (k *key) appliesTo(role Role) bool { return k.forAgent || role != RoleAgent }

func variableName(key string) string {
	return envPrefix + strings.ToUpper(strings.ReplaceAll(key, "-", "_"))
}

// NearestKey returns the key that is spelled most like name.
func NearestKey(name string) string {
	names := make([]string, len(keys))
	for i, k := range keys {
		names[i] = k.name
	}
	near, _ := Nearest(name, names)
	return near
}

// Nearest returns the known name that is spelled most like name, and whether
// the two are alike enough for one to be a slip for the other.
func Nearest(name string, known []string) (near string, alike bool) {
	name = strings.ToLower(strings.ReplaceAll(strings.Trim(plaintext.Line(name, 64), "- "), "_", "-"))
	// Distances are in half edits, so that an abbreviation such as "mode" ranks between two edits and three.
	distance := func(candidate string) int {
		halves := 2 * levenshtein.ComputeDistance(name, candidate)
		if len(name) >= 4 && strings.Contains(candidate, name) {
			return min(halves, 5)
		}
		return halves
	}
	near = slices.MinFunc(known, func(a, b string) int {
		return cmp.Or(distance(a)-distance(b), len(a)-len(b))
	})
	return near, distance(near) <= max(5, 2*len(name)/3)
}

// quote makes a user's text fit for one line of an error.
func quote(text string) string { return strconv.Quote(plaintext.Line(text, 120)) }

type layer int

const (
	layerDefault layer = iota
	layerFile
	layerVariable
	layerFlag
)

// origin says where a value was written. Its fields, and those of value and
// setting, are exported because koanf's deep copy drops all others.
type origin struct {
	Layer layer
	Name  string // a path, a variable or a flag
	Line  int
}

func (o origin) String() string {
	switch {
	case o.Layer == layerDefault:
		return "default"
	case o.Line > 0:
		return fmt.Sprintf("%s:%d", o.Name, o.Line)
	}
	return o.Name
}

func (o origin) errorf(format string, args ...any) error {
	return fmt.Errorf("%s: %w", o, fmt.Errorf(format, args...))
}

// about starts a message on a key, without naming it twice for a flag.
func (o origin) about(key string) string {
	switch {
	case o.Layer == layerDefault:
		return key
	case o.Name == "--"+key:
		return o.Name
	}
	return o.String() + ": " + key
}

// value is one scalar, as typed.
type value struct {
	Text string
	At   origin
}

// setting is what one layer says about a key. No values means the default.
type setting struct {
	Values []value `copy:"shallow"` // koanf copies a layer several times, and a deep copy is slow
	At     origin
}

// tree is koanf's form of a layer. Its leaves are settings, or values under policies.
type tree = map[string]any
