//go:build linux

package lab

import (
	"context"
	"os"
	"time"
)

// T is the part of testing.TB that the lab uses. [Program] supplies one outside tests.
type T interface {
	Cleanup(func())
	Context() context.Context
	Failed() bool
	Fatalf(format string, args ...any)
	Helper()
	Logf(format string, args ...any)
	Name() string
	Skipf(format string, args ...any)
}

// WaitLimit bounds every wait. Only a failing test reaches it, so it allows for a busy machine.
const WaitLimit = 3 * time.Minute

// Eventually calls check until it returns nil, and fails with its last error after [WaitLimit].
func Eventually(t T, what string, check func() error) {
	t.Helper()
	Within(t, WaitLimit, what, check)
}

// Within is [Eventually] with a limit of the caller's.
func Within(t T, limit time.Duration, what string, check func() error) {
	t.Helper()
	deadline := time.Now().Add(limit)
	for pause := 10 * time.Millisecond; ; pause = min(pause*3/2, 500*time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) || t.Context().Err() != nil {
			t.Fatalf("gave up waiting for %s: %v", what, err)
		}
		time.Sleep(pause)
	}
}

// Skip skips a test that this machine cannot run. In CI it fails instead.
func Skip(t T, why string) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatalf("CI must run every test, but %s", why)
	}
	t.Skipf("SKIPPED: %s", why)
}

// Root reports whether the lab was started by root. Inside the lab every user has ID 0.
func Root() bool { return os.Getenv(envRoot) == "true" }

// NeedRoot skips the test unless the lab was started by root.
func NeedRoot(t T) {
	t.Helper()
	if !Root() {
		Skip(t, "this needs root")
	}
}

func must(t T, what string, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%s: %v", what, err)
	}
}
