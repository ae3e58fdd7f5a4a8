// Package cmdline joins Postern's flags for a program with the user's *-arg entries.
package cmdline

import (
	"maps"
	"slices"
	"strings"
)

// Flags is a command line: each flag's values, in order, by name.
type Flags map[string][]string

// Parse reads a user's entries alone.
func Parse(users []string) Flags { return Merge(nil, users) }

// Merge lays the user's NAME=VALUE entries, with or without dashes, over our flags.
// A user's entry replaces our flag of that name, and may be repeated.
// NAME+=VALUE adds to the end of our comma-separated value, and NAME-=VALUE to its start.
func Merge(ours map[string]string, users []string) Flags {
	values := make(Flags, len(ours))
	for name, value := range ours {
		values[name] = []string{value}
	}
	replaced := map[string]bool{}
	for _, entry := range users {
		name, value, hasValue := strings.Cut(strings.TrimLeft(strings.TrimSpace(entry), "-"), "=")
		if !hasValue {
			value = "true"
		}
		// The programs treat '_' in a flag's name as '-'.
		base := strings.ReplaceAll(strings.TrimRight(name, "+-"), "_", "-")
		edit, have := name[len(base):], values[base]
		switch {
		case base == "":
		case edit == "+" && len(have) > 0:
			have[len(have)-1] += "," + value
		case edit == "-" && len(have) > 0:
			have[0] = value + "," + have[0]
		case replaced[base]:
			values[base] = append(have, value)
		default:
			values[base], replaced[base] = []string{value}, true
		}
	}
	return values
}

// Has reports whether the flag is given, if only with an empty value.
func (f Flags) Has(name string) bool { return len(f[name]) > 0 }

// Value returns the flag's last value, which is the one that a program takes.
func (f Flags) Value(name string) string {
	if !f.Has(name) {
		return ""
	}
	return f[name][len(f[name])-1]
}

// Set gives the flag this one value.
func (f Flags) Set(name, value string) { f[name] = []string{value} }

// List returns the items of a flag that takes a comma-separated list.
func (f Flags) List(name string) []string {
	return strings.FieldsFunc(strings.Join(f[name], ","), func(r rune) bool { return r == ',' })
}

// Include adds to the end of such a list the items that it lacks.
func (f Flags) Include(name string, items ...string) {
	list := f.List(name)
	for _, item := range items {
		if !slices.Contains(list, item) {
			list = append(list, item)
		}
	}
	f.Set(name, strings.Join(list, ","))
}

// Args returns the command line, sorted by name.
func (f Flags) Args() []string {
	var args []string
	for _, name := range slices.Sorted(maps.Keys(f)) {
		for _, value := range f[name] {
			args = append(args, "--"+name+"="+value)
		}
	}
	return args
}
