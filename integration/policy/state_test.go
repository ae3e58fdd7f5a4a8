//go:build linux

package policy

import (
	"log/slog"
	"testing"
	"time"

	"github.com/postern-project/postern/host/policy/sandbox"
	"github.com/postern-project/postern/sdk"
)

func TestAPolicyMayKeepItsRequests(t *testing.T) {
	module, err := sandbox.Load(t.Context(), read(t, modulePath(t, "unruly")),
		sandbox.Options{Timeout: time.Minute, MemoryLimit: 64 << 20, Trusted: true, Log: slog.New(slog.DiscardHandler)})
	must(t, err)
	defer module.Close()
	want := ""
	for i, host := range []string{"first", "other", "other"} {
		request := sdk.Request{Host: host, Port: 9008, Time: time.Unix(int64(1+i), 0).UTC()}
		answer, err := module.Decide(request.AppendWire(nil), time.Minute)
		if want += host + request.Time.Format(" 05,"); err != nil || answer.Reason != want {
			t.Fatalf("got %q, %v; want %q", answer.Reason, err, want)
		}
	}
}
