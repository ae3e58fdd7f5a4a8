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
	return noProxy(append([]string{os.Getenv("NO_PROXY"), os.Getenv("no_proxy")}, exceptions...))
}

// PrefixedProxy is NoProxy for a program that can have proxy variables of its own:
// with the prefix CONTAINERD_, CONTAINERD_HTTPS_PROXY takes the place of HTTPS_PROXY.
func PrefixedProxy(prefix string, exceptions ...string) []string {
	env := NoProxy(exceptions...)
	for _, name := range []string{"HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"} {
		value, set := os.LookupEnv(prefix + name)
		if !set {
			value, set = os.LookupEnv(prefix + strings.ToLower(name))
		}
		switch {
		case !set:
		case name == "NO_PROXY":
			copy(env, noProxy(append([]string{value}, exceptions...)))
		default:
			env = append(env, name+"="+value, strings.ToLower(name)+"="+value)
		}
	}
	return env
}

func noProxy(exceptions []string) []string {
	list := strings.Join(slices.DeleteFunc(exceptions, func(s string) bool { return s == "" }), ",")
	return []string{"NO_PROXY=" + list, "no_proxy=" + list}
}
