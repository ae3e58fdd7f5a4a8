package process

import (
	"os"
	"slices"
	"strings"
)

// environment is ours without what a child must not have: tokens and S3
// keys, and the socket on which it could tell systemd that we are ready.
func environment(extra []string) []string {
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return strings.HasPrefix(name, "POSTERN_") || slices.Contains(withheld, name)
	})
	return append(env, extra...)
}

var withheld = []string{"NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"}

// NoProxy returns environment entries that add hosts and CIDRs to the user's own proxy exceptions.
func NoProxy(exceptions ...string) []string {
	all := slices.Concat([]string{os.Getenv("NO_PROXY"), os.Getenv("no_proxy")}, exceptions)
	list := strings.Join(slices.DeleteFunc(all, func(s string) bool { return s == "" }), ",")
	return []string{"NO_PROXY=" + list, "no_proxy=" + list}
}
