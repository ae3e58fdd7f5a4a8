package process

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

func TestArgs(t *testing.T) {
	ours := map[string]string{"a": "1", "list": "x"}
	for users, want := range map[string]string{
		"":                  "--a=1 --list=x",
		"--a=2":             "--a=2 --list=x",
		"a=2 a=3":           "--a=2 --a=3 --list=x",
		"list+=y list-=w":   "--a=1 --list=w,x,y",
		"new_flag=k=v,w on": "--a=1 --list=x --new-flag=k=v,w --on=true",
	} {
		if got := strings.Join(Args(ours, strings.Fields(users)), " "); got != want {
			t.Errorf("with %q: %s, want %s", users, got, want)
		}
	}
}

func FuzzArgs(f *testing.F) {
	f.Add("a+=b", "--a_b=c=d")
	f.Fuzz(func(t *testing.T, first, second string) {
		for _, arg := range Args(map[string]string{"a": "1"}, []string{first, second}) {
			if !strings.HasPrefix(arg, "--") || strings.HasPrefix(arg, "--=") || !strings.Contains(arg, "=") {
				t.Errorf("%q is not one flag with a value", arg)
			}
		}
	})
}

func shell(t *testing.T, script string) *Child {
	t.Helper()
	supervisor := NewSupervisor(t.TempDir(), slog.New(slog.DiscardHandler))
	child, err := supervisor.Start(Spec{Name: "sh", Path: "/bin/sh", Args: []string{"-c", script}, Grace: 50 * time.Millisecond})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = supervisor.Stop(context.Background()) })
	return child
}

func await(t *testing.T, child *Child, holds func(Status, string) bool) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if err := child.WaitReady(ctx, func(context.Context) error {
		status := child.Status()
		if output, _ := os.ReadFile(status.LogFile); !holds(status, string(output)) {
			return errors.New("not yet")
		}
		return nil
	}); err != nil {
		t.Fatal(err)
	}
}

func TestAKilledChildIsRestarted(t *testing.T) {
	child := shell(t, "exec sleep 600")
	first := child.Status().PID
	if err := syscall.Kill(first, syscall.SIGKILL); err != nil {
		t.Fatal(err)
	}
	await(t, child, func(s Status, _ string) bool { return s.PID != 0 && s.PID != first && s.Restarts == 1 })
}

func TestAChildThatKeepsFailingIsReportedInItsOwnWords(t *testing.T) {
	child := shell(t, `printf 'Error: no such \033flag\nusage\n'; exit 3`)
	err := child.WaitReady(t.Context(), func(context.Context) error { return errors.New("down") })
	if err == nil || !strings.Contains(err.Error(), "exit status 3: Error: no such ?flag") || child.Status().item().Healthy {
		t.Errorf("WaitReady: %v; health %+v", err, child.Status().item())
	}
}

func TestStopEndsAChildThatIgnoresSIGTERM(t *testing.T) {
	child := shell(t, `trap '' TERM; echo deaf; exec sleep 600`)
	await(t, child, func(_ Status, output string) bool { return output == "deaf\n" })
	pid := child.Status().PID
	_ = child.Stop(t.Context())
	if err := syscall.Kill(pid, 0); !errors.Is(err, syscall.ESRCH) {
		t.Errorf("after Stop, signal 0 gives %v", err)
	}
}

func TestAFirstLaunchFailureIsReturned(t *testing.T) {
	supervisor := NewSupervisor(t.TempDir(), slog.New(slog.DiscardHandler))
	if _, err := supervisor.Start(Spec{Name: "ghost", Path: "/no/such/file"}); err == nil || len(supervisor.Status()) != 0 {
		t.Errorf("Start: %v, with children %v", err, supervisor.Status())
	}
}

func TestChildrenInheritNoSecrets(t *testing.T) {
	t.Setenv("POSTERN_TOKEN", "hunter2")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
	t.Setenv("HARMLESS", "kept")
	env := environment(nil)
	if strings.Contains(strings.Join(env, " "), "hunter2") || !slices.Contains(env, "HARMLESS=kept") {
		t.Error("want the secrets dropped and the rest kept")
	}
}

func TestPrefixedProxyVariablesTakeThePlaceOfThePlainOnes(t *testing.T) {
	t.Setenv("NO_PROXY", "all.test")
	t.Setenv("no_proxy", "")
	if got := strings.Join(PrefixedProxy("X_", ".svc"), " "); got != "NO_PROXY=all.test,.svc no_proxy=all.test,.svc" {
		t.Errorf("got %s", got)
	}
	t.Setenv("X_NO_PROXY", "own.test")
	t.Setenv("X_https_proxy", "p")
	if got := strings.Join(PrefixedProxy("X_", ".svc"), " "); got != "NO_PROXY=own.test,.svc no_proxy=own.test,.svc HTTPS_PROXY=p https_proxy=p" {
		t.Errorf("got %s", got)
	}
}
