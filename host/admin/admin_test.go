package admin

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func start(t *testing.T) (*Server, *Client, string) {
	t.Helper()
	path, server := filepath.Join(t.TempDir(), "admin.sock"), NewServer()
	if err := server.Listen(path, slog.New(slog.DiscardHandler)); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { server.Close(context.Background()) })
	return server, NewClient(path), path
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %q", err, text)
	}
}

func TestCall(t *testing.T) {
	server, client, path := start(t)
	_, err := Call[string, int](t.Context(), client, "/length", "early")
	wantError(t, err, "has been starting for")

	server.Mount([]Route{JSON("/length", func(_ context.Context, s string) (int, error) {
		if s == "" {
			return 0, errors.New("nothing to measure")
		}
		return len(s), nil
	})})
	if n, err := Call[string, int](t.Context(), client, "/length", "four"); n != 4 || err != nil {
		t.Errorf("got %d, %v", n, err)
	}
	_, err = Call[string, int](t.Context(), client, "/length", "")
	wantError(t, err, "nothing to measure")
	_, err = Call[int, int](t.Context(), client, "/length", 1)
	wantError(t, err, "cannot read the request")
	_, err = Call[string, int](t.Context(), client, "/length", strings.Repeat("a", maxRequestSize))
	wantError(t, err, "too large")
	_, err = Call[string, int](t.Context(), client, "/other", "")
	wantError(t, err, "does not offer /other")

	if info, err := os.Stat(path); err != nil || info.Mode() != fs.ModeSocket|0o600 {
		t.Errorf("the socket is %v, %v", info, err)
	}
	server.Close(t.Context())
	if _, err = Call[string, int](t.Context(), client, "/length", "late"); !errors.Is(err, ErrNotRunning) {
		t.Errorf("after Close: %v", err)
	}
}

func TestWatchTellsHowAStreamEnded(t *testing.T) {
	server, client, _ := start(t)
	left := make(chan struct{}, 2)
	server.Mount([]Route{Stream("/count", func(ctx context.Context, then string, send func(int) error) error {
		if err := errors.Join(send(0), send(1)); err != nil || then == "end" {
			return err
		}
		if then == "fail" {
			return errors.New("ran out of numbers")
		}
		<-ctx.Done()
		left <- struct{}{}
		return nil
	})})
	watch := func(ctx context.Context, then string, afterLast func()) error {
		var got []int
		err := Watch(ctx, client, "/count", then, func(n int) error {
			if got = append(got, n); n == 1 {
				afterLast()
			}
			return nil
		})
		if !slices.Equal(got, []int{0, 1}) {
			t.Errorf("%s: got %v", then, got)
		}
		return err
	}
	if err := watch(t.Context(), "end", func() {}); err != nil {
		t.Error(err)
	}
	wantError(t, watch(t.Context(), "fail", func() {}), "ran out of numbers")

	ctx, cancel := context.WithCancel(t.Context())
	if err := watch(ctx, "wait", cancel); err != nil {
		t.Errorf("a cancelled watch: %v", err)
	}
	<-left
	wantError(t, watch(t.Context(), "wait", func() { server.Close(t.Context()) }), "the server is stopping")
}
