package process

import (
	"maps"
	"slices"
	"strings"
)

// Args builds a command line from our flags and the user's NAME=VALUE entries, with or without dashes.
// A user's entry replaces our flag of that name, and may be repeated.
// NAME+=VALUE adds to the end of our comma-separated value, and NAME-=VALUE to its start.
func Args(ours map[string]string, users []string) []string {
	values := make(map[string][]string, len(ours))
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
	var args []string
	for _, name := range slices.Sorted(maps.Keys(values)) {
		for _, value := range values[name] {
			args = append(args, "--"+name+"="+value)
		}
	}
	return args
}

// Value returns the last value of the named flag in a command line that Args built.
func Value(args []string, name string) string {
	for _, arg := range slices.Backward(args) {
		if value, ok := strings.CutPrefix(arg, "--"+name+"="); ok {
			return value
		}
	}
	return ""
}
