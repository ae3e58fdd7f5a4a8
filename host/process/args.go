package process

import (
	"slices"
	"strings"

	"github.com/postern-project/postern/host/internal/cmdline"
)

// Args builds a command line from our flags and the user's NAME=VALUE entries, with or without dashes.
// A user's entry replaces our flag of that name, and may be repeated.
// NAME+=VALUE adds to the end of our comma-separated value, and NAME-=VALUE to its start.
func Args(ours map[string]string, users []string) []string {
	return cmdline.Merge(ours, users).Args()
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
