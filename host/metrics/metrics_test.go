package metrics

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/postern-project/postern/host/health"
)

func expect(t *testing.T, handler http.Handler, path string, status int, text string) {
	t.Helper()
	got := httptest.NewRecorder()
	handler.ServeHTTP(got, httptest.NewRequestWithContext(t.Context(), http.MethodGet, path, nil))
	if body := got.Body.String(); got.Code != status || !strings.Contains(body, text) || strings.Contains(body, "private") {
		t.Errorf("%s: got %d %q, want %d with %q and no detail", path, got.Code, body, status, text)
	}
}

func TestProbesFollowTheChecks(t *testing.T) {
	monitor := health.NewMonitor()
	handler := Handler(NewRegistry(monitor), monitor, false)
	expect(t, handler, "/healthz", http.StatusOK, "ok")
	expect(t, handler, "/readyz", http.StatusServiceUnavailable, "starting")

	monitor.Run([]health.Check{{Name: "etcd", Report: func(context.Context) []health.Item {
		return []health.Item{{Name: "private", Detail: "private", Gates: true}}
	}}})
	expect(t, handler, "/healthz", http.StatusOK, "ok")
	expect(t, handler, "/readyz", http.StatusServiceUnavailable, "not ready: etcd")
	expect(t, handler, "/metrics", http.StatusOK, `postern_unhealthy_items{check="etcd"} 1`)

	monitor.Run(nil)
	expect(t, handler, "/readyz", http.StatusOK, "ok")
	expect(t, handler, "/metrics", http.StatusOK, "\npostern_ready 1")
}

func TestProfilesAreServedOnRequestAndNeverTheCommandLine(t *testing.T) {
	monitor := health.NewMonitor()
	expect(t, Handler(NewRegistry(monitor), monitor, false), "/debug/pprof/goroutine", http.StatusNotFound, "")
	handler := Handler(NewRegistry(monitor), monitor, true)
	expect(t, handler, "/debug/pprof/goroutine?debug=1", http.StatusOK, "goroutine profile")
	expect(t, handler, "/debug/pprof/cmdline", http.StatusNotFound, "")
}
