package podnet

import (
	"context"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/postern-project/postern/host/peers"
)

func TestAFaultIsRetriedForAsLongAsItLasts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := peers.NewTable()
		// No machine has this address, so each attempt ends before it changes anything.
		table.Replace([]peers.Peer{peer("self", "255.255.255.255", "10.42.1.0/24")})
		attempts := 0
		n := &Network{
			Node: "self", Backend: HostGW, Log: slog.New(slog.DiscardHandler),
			Follower: &peers.Follower{Get: func(ctx context.Context, path string) (*http.Response, error) {
				w := httptest.NewRecorder()
				table.ServeHTTP(w, httptest.NewRequestWithContext(ctx, http.MethodGet, path, nil))
				return w.Result(), ctx.Err()
			}},
			Report: func(err error) {
				if err != nil && strings.Contains(err.Error(), "no longer has the address") {
					attempts++
				}
			},
		}
		ctx, cancel := context.WithTimeout(t.Context(), repairEvery-time.Second)
		defer cancel()
		if n.Run(ctx); attempts < 5 {
			t.Errorf("%d attempts were made before the first repair", attempts)
		}
	})
}
